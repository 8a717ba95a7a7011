// Drawing one slice, in radiological orientation. `scene` is the decoded phase, and `state` is that of `Viewer`.

const ORIENTATIONS = [
  { title: "Axial", right: 0, down: 1, normal: 2, downSign: 1, letters: "RLAP" }, // left, right, top, bottom
  { title: "Coronal", right: 0, down: 2, normal: 1, downSign: -1, letters: "RLSI" },
  { title: "Sagittal", right: 1, down: 2, normal: 0, downSign: -1, letters: "APSI" },
];
const MAX_RASTER_PIXELS = 512, CHECKER_COUNT = 8, MAP_OPACITY = 0.4;
const OMITTED_LEVEL = 0.45; // under 0.5, so that the grey covers the edge of the removed voxels
const OUTLINE_OMITTED_LEVEL = 0.3; // and no outline is drawn along that edge

const formatCoordinate = (value, axis) => `${["RL", "AP", "IS"][axis][+(value >= 0)]} ${Math.abs(value).toFixed(1)}`;
const formatColour = (colour) => `rgb(${colour.map((channel) => Math.round(255 * channel)).join(" ")})`;

/** Return the plane with `size` samples across the field of view, through the cursor. */
function makePlane(axes, { centre, cursor, fieldOfView }, size) {
  const plane = { axes, origin: centre.with(axes.normal, cursor[axes.normal]), step: fieldOfView / size, size };
  return { ...plane, origin: toPosition(plane, (1 - size) / 2, (1 - size) / 2) };
}

function drawSlice(canvas, axes, scene, state) {
  const size = canvas.clientWidth;
  if (!size) return;
  canvas.width = canvas.height = Math.round(size * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(canvas.width / size, canvas.width / size);
  const raster = makePlane(axes, state, Math.min(size, MAX_RASTER_PIXELS)), plane = makePlane(axes, state, size);
  const buffer = new OffscreenCanvas(raster.size, raster.size);
  buffer.getContext("2d").putImageData(composeImages(raster, scene, state), 0, 0);
  context.drawImage(buffer, 0, 0, size, size);
  context.translate(0.5, 0.5); // to the centres of the pixels
  if (state.hasOutlines) drawOutlines(context, plane, raster, scene, state);
  drawAnnotations(context, plane, state);
}

function composeImages(plane, scene, state) {
  const { size } = plane, picture = new ImageData(size, size), pixels = picture.data;
  const [fixed, moving] = scene.images.map((volumes, layer) => windowImage(volumes, plane, scene, state, layer));
  const [fixedOmitted, movingOmitted] = scene.omitted.map((region) => region && samplePlane([region], plane));
  const [fixedLimit, movingLimit] = scene.omitted.map((region) => region && toMapCode(region, OMITTED_LEVEL));
  const mapCodes = scene.map && samplePlane([scene.map], plane), mapColours = scene.map && buildMapColours(scene);
  const omittedColour = scene.colours.omitted, isPair = Boolean(fixed && moving);
  const mapOpacity = fixed || moving ? MAP_OPACITY : 2 * MAP_OPACITY;
  for (let index = 0; index < size * size; index++) {
    const isFixedOmitted = fixedOmitted?.[index] > fixedLimit, isMovingOmitted = movingOmitted?.[index] > movingLimit;
    let weight = isPair ? state.blend : +!fixed; // of the moving image
    if (isPair && state.mode === "checkerboard") {
      weight = (Math.floor((CHECKER_COUNT * (index % size)) / size) + Math.floor((CHECKER_COUNT * index) / size ** 2)) % 2;
    }
    const isFused = isPair && state.mode === "fusion";
    for (let channel = 0; channel < 3; channel++) {
      const first = fixed?.[index] ?? 0, second = isMovingOmitted ? omittedColour[channel] : (moving?.[index] ?? 0);
      let value = first + (isFused ? +(channel !== 1) : weight) * (second - first);
      if (isFixedOmitted) value = omittedColour[channel];
      else if (mapCodes?.[index]) value += mapOpacity * (mapColours[Math.round(mapCodes[index])][channel] - value);
      pixels[4 * index + channel] = 255 * value;
    }
    pixels[4 * index + 3] = 255;
  }
  return picture;
}

/** Return the brightness, from 0 to 1, of one image on `plane`; or null if there is no such image. */
function windowImage(volumes, plane, scene, state, layer) {
  if (!volumes.length) return null;
  const [low, high] = state.windows[layer];
  const table = Float32Array.from({ length: 257 }, (_, code) => (toImageValue(scene.scales[layer], code) - low) / (high - low));
  return samplePlane(volumes, plane).map((code) => {
    const lower = Math.floor(code);
    return code >= 0 ? clamp(table[lower] + (code - lower) * (table[lower + 1] - table[lower]), 0, 1) : 0;
  });
}

const toMapCode = ({ range: [low, high] }, value) => 1 + (254 * (value - low)) / (high - low);
const getColourStops = ({ map, colours }) => (map.isRatio ? colours.ratio : colours.heat);

function buildMapColours(scene) {
  const { map } = scene, stops = getColourStops(scene);
  return Array.from({ length: 256 }, (_, code) => {
    const value = toMapValue(map, code);
    const fraction = map.isRatio ? 0.5 + Math.log(Math.max(value, 1e-3)) / Math.log(map.maxValue) / 2 : value / map.maxValue;
    const position = clamp(fraction, 0, 0.9999) * (stops.length - 1), lower = Math.floor(position);
    return mixVectors(stops[lower], stops[lower + 1], position - lower);
  });
}

function drawOutlines(context, plane, raster, scene, state) {
  const regions = scene.omitted.filter(Boolean);
  const isOmitted = (position) =>
    regions.some((region) => samplePoint([region], position) > toMapCode(region, OUTLINE_OMITTED_LEVEL));
  context.lineCap = "round";
  // In reverse, so that the targets lie on top.
  for (let index = scene.shapes.length - 1; index >= 0; index--) {
    const shape = scene.shapes[index];
    if (!shape || !state.isOutlineVisible[index]) continue;
    const pointWidth = shape.cellCount > 100 ? 2.5 : 7;
    context.lineWidth = shape.cellSize === 1 ? pointWidth : scene.outlines[index].isTarget ? 2 : 1.25;
    context.strokeStyle = formatColour(scene.outlines[index].colour);
    context.beginPath();
    for (const [start, end] of intersectShape(shape, raster)) {
      if (index !== scene.uncutIndex && isOmitted(start)) continue;
      const [x, y] = toPlane(plane, end);
      context.moveTo(...toPlane(plane, start));
      context.lineTo(x + 0.01, y); // a line of no length is not drawn
    }
    context.stroke();
  }
}

function drawAnnotations(context, plane, { cursor, fieldOfView }) {
  const { size, axes, step } = plane, [x, y] = toPlane(plane, cursor);
  const barMm = [200, 100, 50, 20, 10, 5, 2, 1].find((length) => length < fieldOfView / 4) ?? 1;
  Object.assign(context, { lineWidth: 1, strokeStyle: "#ffffffb0", font: "13px system-ui, sans-serif", textBaseline: "middle" });
  context.beginPath();
  for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
    context.moveTo(x + 5 * dx, y + 5 * dy);
    context.lineTo(x + 12 * dx, y + 12 * dy);
  }
  context.rect(8, size - 8, barMm / step, 1);
  context.stroke();
  const drawText = (text, left, top, textAlign, fillStyle) => {
    Object.assign(context, { textAlign, fillStyle, strokeStyle: "#000", lineWidth: 3, lineJoin: "round" });
    context.strokeText(text, left, top);
    context.fillText(text, left, top);
  };
  [[9, size / 2], [size - 10, size / 2], [size / 2, 10], [size / 2, size - 10]].forEach(([left, top], index) =>
    drawText(axes.letters[index], left, top, "center", "#ffe14d"),
  );
  drawText(axes.title, 6, 10, "left", "#fff");
  drawText(`${formatCoordinate(cursor[axes.normal], axes.normal)} mm`, size - 7, 10, "right", "#fff");
  drawText(`${barMm} mm`, 8, size - 19, "left", "#fff");
}
