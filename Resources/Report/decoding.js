// Decoding the volumes and shapes that tissueshift/report/viewer_encoding.py writes.

const JPEG_BLOCK_PIXELS = 8;
const decodedItems = new WeakMap();

/** Return a promise of `item` with its `voxels`, or its `vertices` and `cells`. Each item is decoded once. */
function decodeItem(item) {
  if (!item) return null;
  if (!decodedItems.has(item)) decodedItems.set(item, decodeContent(item).then((content) => ({ ...item, ...content })));
  return decodedItems.get(item);
}

const decodeItems = (items) => Promise.all(items.map(decodeItem));

async function decodeContent(item) {
  const text = atob(item.data), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const blob = new Blob([bytes]);
  if (item.format === "jpeg") return { voxels: await decodeMosaic(item, blob), isPacked: false, hasGaps: false };
  const buffer = await new Response(blob.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  if (item.format === "mesh") return decodeMesh(item, buffer);
  return { voxels: new Uint8Array(buffer), isPacked: item.format === "bits", hasGaps: item.format === "bytes" };
}

async function decodeMosaic({ size: [nx, ny, nz], columnCount }, blob) {
  const bitmap = await createImageBitmap(blob);
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  const pixels = context.getImageData(0, 0, width, height).data, voxels = new Uint8Array(nx * ny * nz);
  const [tileWidth, tileHeight] = [nx, ny].map((count) => JPEG_BLOCK_PIXELS * Math.ceil(count / JPEG_BLOCK_PIXELS));
  for (let k = 0, index = 0; k < nz; k++) {
    for (let j = 0; j < ny; j++) {
      const rowStart = (Math.floor(k / columnCount) * tileHeight + j) * width + (k % columnCount) * tileWidth;
      for (let i = 0; i < nx; i++) voxels[index++] = pixels[4 * (rowStart + i)];
    }
  }
  return voxels;
}

function decodeMesh({ cellSize, cellCount, step, bounds: [lower] }, buffer) {
  const cells = new Int32Array(buffer, 0, cellSize * cellCount);
  for (let index = cellSize; index < cells.length; index++) cells[index] += cells[index - cellSize];
  const lattice = new Uint16Array(buffer, cells.byteLength);
  return { cells, vertices: Float32Array.from(lattice, (value, index) => lower[index % 3] + step * value) };
}

/** Return the image value of the 8-bit `code`, on the piecewise linear scale of `image`. */
function toImageValue({ codes, values }, code) {
  const end = Math.max(codes.findIndex((knot) => knot >= Math.min(code, 255)), 1);
  return values[end - 1] + ((code - codes[end - 1]) / (codes[end] - codes[end - 1])) * (values[end] - values[end - 1]);
}

const toMapValue = ({ range: [low, high] }, code) => low + ((code - 1) / 254) * (high - low);
