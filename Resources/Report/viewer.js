// The viewer's state and controls. Users' text enters the page only as text nodes.

const CT_PRESETS = { Abdomen: [-160, 240], Liver: [-15, 135], Lung: [-1350, 150], Bone: [-500, 1300] }; // black, white
const PLAY_INTERVAL_MS = 250, ZOOM_FACTOR = 1.25, MIN_FIELD_OF_VIEW_MM = 15, TARGET_MARGIN_MM = 25;
const WHEEL_PIXELS_PER_STEP = 40, SATURATED_CODE = 250;

const getMidpoint = ([lower, upper]) => mixVectors(lower, upper, 0.5);
const getLongestSide = ([lower, upper]) => Math.max(...upper.map((value, axis) => value - lower[axis]));
const roundDigits = (value) => Number(value.toPrecision(4));

class Viewer {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.querySelector("script").textContent);
    this.panes = [...root.querySelectorAll(".pane")];
    const { images, outlines, initialFrame } = this.data;
    this.state = {
      phase: initialFrame,
      mode: "blend",
      blend: 0.5,
      mapName: "",
      windows: images.map((image) => image?.window),
      windowedLayer: images[0] ? 0 : 1,
      hasOutlines: true,
      isOutlineVisible: outlines.map((outline) => outline.isVisible),
    };
    this.zoomTo(-1);
    const target = this.getShapes().find((shape, index) => shape && outlines[index].isTarget);
    if (target) this.moveCursor(target.anchor);
    this.fillControls();
    this.connectControls();
    this.panes.forEach((pane, index) => this.connectPane(pane, ORIENTATIONS[index]));
    this.find(".message").hidden = true;
    this.find(".interface").hidden = false;
    new ResizeObserver(() => this.requestDraw()).observe(this.find(".panes"));
    this.requestDraw();
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  getControl(name) {
    return this.find(`[name=${name}]`);
  }

  getShapes() {
    return [...this.data.frames[this.state.phase].shapes, ...this.data.staticShapes];
  }

  /** Move the cursor to the slices nearest to `position`, or exactly there if `isExact`. */
  moveCursor(position, isExact = false) {
    const { origin, steps, bounds: [lower, upper] } = this.data;
    this.state.cursor = position.map((value, axis) => {
      const offset = clamp(value, lower[axis], upper[axis]) - origin[axis];
      return origin[axis] + (isExact ? offset : steps[axis] * Math.round(offset / steps[axis]));
    });
  }

  /** Frame the outline `index`, or everything for -1. */
  zoomTo(index) {
    const shape = this.getShapes()[index], bounds = (shape ?? this.data).bounds;
    this.state.centre = getMidpoint(bounds);
    this.state.fieldOfView = shape ? getLongestSide(bounds) + 2 * TARGET_MARGIN_MM : 1.04 * getLongestSide(bounds);
    if (shape) this.state.isOutlineVisible[index] = this.state.hasOutlines = true;
    if (shape || !this.state.cursor) this.moveCursor(shape?.anchor ?? this.state.centre, shape?.format === "mesh");
  }

  zoomBy(factor) {
    const { state } = this;
    const fieldOfView = clamp(state.fieldOfView / factor, MIN_FIELD_OF_VIEW_MM, 2 * getLongestSide(this.data.bounds));
    state.centre = mixVectors(state.cursor, state.centre, fieldOfView / state.fieldOfView);
    state.fieldOfView = fieldOfView;
  }

  stepSlice(axis, count) {
    const { cursor } = this.state;
    this.moveCursor(cursor.with(axis, cursor[axis] + count * this.data.steps[axis]));
  }

  stepPhase(count) {
    const { length } = this.data.frames;
    this.state.phase = (this.state.phase + count + length) % length;
  }

  setWindow(level, width) {
    if (Number.isFinite(level) && width > 0) this.state.windows[this.state.windowedLayer] = [level - width / 2, level + width / 2];
  }

  /** Replace all generated content, because a saved copy of the page already has some. */
  fillControls() {
    const { images, outlines, frames, excludedCount } = this.data;
    const mapNames = [...new Set(frames.flatMap((frame) => Object.keys(frame.maps)))];
    const shapes = this.getShapes(), imageOptions = images.map((image, layer) => image && new Option(image.name, layer));
    const targetOptions = outlines.map(({ name }, index) => shapes[index] && new Option(name, index));
    this.getControl("target").replaceChildren(new Option("Everything", -1), ...targetOptions.filter(Boolean));
    this.getControl("map").replaceChildren(new Option("None", ""), ...mapNames.map((name) => new Option(name, name)));
    this.getControl("windowed-image").replaceChildren(...imageOptions.filter(Boolean));
    this.getControl("phase").max = frames.length - 1;
    this.getControl("play").textContent = "Play";
    this.root.querySelectorAll(".image-name").forEach((label, layer) => (label.textContent = images[layer]?.name));
    this.find(".targets").hidden = !shapes.some(Boolean);
    this.find(".phases").hidden = frames.length < 2;
    this.find(".blending").hidden = !images.every(Boolean);
    this.find(".windowing").hidden = !images.some(Boolean);
    this.find(".maps").hidden = !mapNames.length;
    const labels = outlines.map(({ name, colour }, index) => {
      const [label, checkbox, swatch] = ["label", "input", "span"].map((tag) => document.createElement(tag));
      checkbox.type = "checkbox";
      checkbox.addEventListener("input", () => (this.state.isOutlineVisible[index] = checkbox.checked));
      swatch.className = "swatch";
      swatch.style.background = formatColour(colour);
      label.append(checkbox, swatch, name);
      return label;
    });
    this.find(".outlines").replaceChildren(...labels, excludedCount ? `${excludedCount} more are not drawn.` : "");
    this.fillPresets();
  }

  fillPresets() {
    const image = this.data.images[this.state.windowedLayer];
    this.presets = { Default: image?.window, ...(image?.is_ct ? CT_PRESETS : {}) };
    this.getControl("preset").replaceChildren(...Object.keys(this.presets).map((name) => new Option(name)));
  }

  connectControls() {
    const { state } = this;
    const readWindow = () => this.setWindow(this.getControl("level").valueAsNumber, this.getControl("width").valueAsNumber);
    const handlers = {
      target: (value) => this.zoomTo(+value),
      phase: (value) => (state.phase = +value),
      mode: (value) => (state.mode = value),
      blend: (value) => Object.assign(state, { blend: value / 100, mode: "blend" }),
      map: (value) => (state.mapName = value),
      preset: (value) => (state.windows[state.windowedLayer] = this.presets[value]),
      level: readWindow,
      width: readWindow,
      "windowed-image": (value) => {
        state.windowedLayer = +value;
        this.fillPresets();
      },
    };
    this.root.addEventListener("input", ({ target }) => {
      handlers[target.name]?.(target.value);
      this.requestDraw();
    });
    this.getControl("play").addEventListener("click", ({ target }) => {
      const advance = () => {
        do this.stepPhase(1);
        while (!this.data.frames[state.phase].isPhase);
        this.requestDraw();
      };
      this.timer = this.timer ? clearInterval(this.timer) : setInterval(advance, PLAY_INTERVAL_MS);
      target.textContent = this.timer ? "Pause" : "Play";
    });
  }

  connectPane(pane, axes) {
    const { state } = this, canvas = pane.querySelector("canvas"), slider = pane.querySelector("input");
    const toggleEnlarged = () => (state.enlargedPane = state.enlargedPane ? null : pane);
    const keyHandlers = {
      ArrowUp: () => this.stepSlice(axes.normal, 1),
      ArrowDown: () => this.stepSlice(axes.normal, -1),
      ArrowRight: () => this.stepPhase(1),
      ArrowLeft: () => this.stepPhase(-1),
      "+": () => this.zoomBy(ZOOM_FACTOR),
      "=": () => this.zoomBy(ZOOM_FACTOR),
      "-": () => this.zoomBy(1 / ZOOM_FACTOR),
      b: () => Object.assign(state, { mode: "blend", blend: +(state.blend < 0.5) }),
      c: () => (state.hasOutlines = !state.hasOutlines),
      Enter: toggleEnlarged,
    };
    let wheelPixels = 0, previousPointer;
    const handlers = {
      keydown: (event) => {
        const handler = keyHandlers[event.key] ?? keyHandlers[event.key.toLowerCase()];
        if (!handler || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        handler();
      },
      wheel: (event) => {
        event.preventDefault();
        // A touchpad sends many small deltas, and a mouse one large delta for each notch.
        wheelPixels += (event.deltaY || event.deltaX) * (event.deltaMode ? WHEEL_PIXELS_PER_STEP : 1);
        if (Math.abs(wheelPixels) < WHEEL_PIXELS_PER_STEP) return;
        const count = -Math.sign(wheelPixels);
        wheelPixels = 0;
        if (event.ctrlKey) this.zoomBy(ZOOM_FACTOR ** count);
        else if (event.shiftKey) this.stepPhase(-count);
        else this.stepSlice(axes.normal, count);
      },
      pointerdown: (event) => {
        canvas.setPointerCapture(event.pointerId);
        previousPointer = event;
        handlers.pointermove(event);
      },
      pointermove: (event) => {
        this.dragPointer(canvas, axes, event, previousPointer);
        previousPointer = event;
      },
      dblclick: toggleEnlarged,
      contextmenu: (event) => event.preventDefault(),
    };
    for (const [type, handler] of Object.entries(handlers)) {
      const handleEvent = (event) => {
        if (type === "pointermove" && !canvas.hasPointerCapture(event.pointerId)) return;
        handler(event);
        this.requestDraw();
      };
      canvas.addEventListener(type, handleEvent, { passive: false });
    }
    const { origin, steps, bounds } = this.data, axis = axes.normal;
    [slider.min, slider.max] = bounds.map((corner) => Math.round((corner[axis] - origin[axis]) / steps[axis]));
    slider.addEventListener("input", () => this.moveCursor(state.cursor.with(axis, origin[axis] + slider.value * steps[axis])));
  }

  dragPointer(canvas, axes, event, previous) {
    const { state } = this, plane = makePlane(axes, state, canvas.clientWidth);
    const [dx, dy] = [event.clientX - previous.clientX, event.clientY - previous.clientY];
    if (event.buttons & 2) {
      const [low, high] = state.windows[state.windowedLayer] ?? [];
      this.setWindow((low + high) / 2 + (dy * (high - low)) / 200, (high - low) * 1.005 ** dx);
    } else if (event.shiftKey || event.buttons & 4) {
      state.centre = toPosition({ ...plane, origin: state.centre }, -dx, -dy);
    } else {
      this.moveCursor(toPosition(plane, event.offsetX - 0.5, event.offsetY - 0.5));
    }
  }

  /** Draw soon, once for all the events until then. `aria-busy` is true while the picture is out of date. */
  async requestDraw() {
    this.isOutdated = true;
    if (this.isDrawing) return;
    this.isDrawing = this.root.ariaBusy = true;
    try {
      while (this.isOutdated) {
        await new Promise(requestAnimationFrame);
        this.isOutdated = false;
        const scene = await this.decodeScene();
        this.updateControls(scene);
        this.panes.forEach((pane, index) => drawSlice(pane.querySelector("canvas"), ORIENTATIONS[index], scene, this.state));
      }
    } catch (error) {
      Object.assign(this.find(".message"), { hidden: false, textContent: `This browser cannot show the viewer: ${error}` });
      throw error;
    } finally {
      this.isDrawing = this.root.ariaBusy = false;
    }
  }

  async decodeScene() {
    const { frames, omitted, images: scales, outlines, colours, uncutIndex } = this.data, frame = frames[this.state.phase];
    const [images, shapes, regions, map] = await Promise.all([
      Promise.all(frame.images.map(decodeItems)),
      decodeItems(this.getShapes()),
      decodeItems(omitted),
      decodeItem(frame.maps[this.state.mapName]),
    ]);
    return { name: frame.name, images, shapes, omitted: regions, map, scales, outlines, colours, uncutIndex };
  }

  updateControls(scene) {
    const { state, data } = this, [low, high] = state.windows[state.windowedLayer] ?? [0, 1];
    const preset = Object.keys(this.presets).find((name) => this.presets[name] === state.windows[state.windowedLayer]);
    const values = { phase: state.phase, "phase-name": scene.name, mode: state.mode, blend: 100 * state.blend, preset };
    for (const [name, value] of Object.entries(values)) this.getControl(name).value = value;
    for (const [name, value] of Object.entries({ level: (low + high) / 2, width: high - low })) {
      if (this.getControl(name) !== document.activeElement) this.getControl(name).value = roundDigits(value);
    }
    this.root.querySelectorAll(".outlines input").forEach((checkbox, index) => {
      Object.assign(checkbox, { checked: state.isOutlineVisible[index], disabled: !state.hasOutlines });
    });
    this.find(".panes").classList.toggle("single", Boolean(state.enlargedPane));
    this.panes.forEach((pane, index) => {
      const axis = ORIENTATIONS[index].normal;
      pane.classList.toggle("enlarged", pane === state.enlargedPane);
      pane.querySelector("input").value = Math.round((state.cursor[axis] - data.origin[axis]) / data.steps[axis]);
    });
    const { map } = scene, legend = this.find(".legend");
    legend.hidden = !map;
    if (map) {
      const [start, bar, end] = legend.children;
      start.textContent = map.isRatio ? roundDigits(1 / map.maxValue) : 0;
      end.textContent = map.isRatio ? map.maxValue : `${map.maxValue.toFixed(1)} mm`;
      bar.style.background = `linear-gradient(to right, ${getColourStops(scene).map(formatColour)})`;
    }
    this.find(".readout").value = this.describeCursor(scene);
  }

  describeCursor({ images, scales, omitted, map }) {
    const { cursor, mapName } = this.state, parts = [`Cursor: ${cursor.map(formatCoordinate).join(", ")} mm`];
    images.forEach((volumes, layer) => {
      const code = samplePoint(volumes, cursor), region = omitted[layer];
      if (Number.isNaN(code) || (region && samplePoint([region], cursor) > toMapCode(region, OMITTED_LEVEL))) return;
      const value = toImageValue(scales[layer], code);
      const text = scales[layer].is_ct ? `${Math.round(value)} HU` : Number(value.toPrecision(3));
      parts.push(`${scales[layer].name}: ${code > SATURATED_CODE ? "at least " : ""}${text}`);
    });
    if (map) {
      const value = toMapValue(map, samplePoint([map], cursor));
      parts.push(`${mapName}: ${Number.isNaN(value) ? "undefined here" : map.isRatio ? value.toFixed(2) : `${value.toFixed(1)} mm`}`);
    } else if (mapName) {
      parts.push(`${mapName}: only on ${this.data.frames.find((frame) => mapName in frame.maps).name}`);
    }
    return parts.join(" · ");
  }
}

for (const root of document.querySelectorAll(".viewer")) new Viewer(root);
