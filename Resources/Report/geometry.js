// Sections of volumes and meshes. Positions are [x, y, z] in LPS millimetres.
//
// A plane is {axes, origin, step, size}: a square of size × size samples, `step` mm apart. `axes.right` and `axes.down`
// are the indices of the LPS axes along its rows and columns, and `axes.downSign` is -1 if the latter runs upwards.

const SLAB_HALF_WIDTH_MM = 2; // lines and points this near to a plane are drawn in it

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function toPosition({ axes, origin, step }, column, row) {
  const position = [...origin];
  position[axes.right] += column * step;
  position[axes.down] += row * step * axes.downSign;
  return position;
}

function toPlane({ axes, origin, step }, position) {
  return [
    (position[axes.right] - origin[axes.right]) / step,
    (axes.downSign * (position[axes.down] - origin[axes.down])) / step,
  ];
}

function toVoxelIndex({ toIndex: m }, [x, y, z]) {
  return [0, 4, 8].map((row) => m[row] * x + m[row + 1] * y + m[row + 2] * z + m[row + 3]);
}

/** Return the trilinear value at the voxel index (i, j, k), or NaN outside the volume. */
function interpolate({ size, voxels, isPacked, hasGaps }, i, j, k) {
  const nx = size[0], ny = size[1], nz = size[2];
  if (!(i >= -0.5 && j >= -0.5 && k >= -0.5 && i <= nx - 0.5 && j <= ny - 0.5 && k <= nz - 0.5)) return NaN;
  const x = clamp(i, 0, nx - 1), y = clamp(j, 0, ny - 1), z = clamp(k, 0, nz - 1);
  const x0 = x | 0, y0 = y | 0, z0 = z | 0, u = x - x0, v = y - y0, w = z - z0;
  const first = x0 + nx * (y0 + ny * z0);
  let sum = 0, weightSum = 0;
  for (let corner = 0; corner < 8; corner++) {
    const weight = (corner & 1 ? u : 1 - u) * (corner & 2 ? v : 1 - v) * (corner & 4 ? w : 1 - w);
    if (weight === 0) continue;
    const index = first + (corner & 1) + (corner & 2 ? nx : 0) + (corner & 4 ? nx * ny : 0);
    const value = isPacked ? (voxels[index >> 3] >> (index & 7)) & 1 : voxels[index];
    if (hasGaps && value === 0) continue;
    sum += weight * value;
    weightSum += weight;
  }
  return weightSum >= 0.5 ? sum / weightSum : NaN;
}

/** Return the values of `volumes` on `plane`, by rows. A later volume covers an earlier one; NaN is outside all. */
function samplePlane(volumes, plane) {
  const { size } = plane;
  const values = new Float32Array(size * size).fill(NaN);
  for (const volume of volumes) {
    const [i0, j0, k0] = toVoxelIndex(volume, plane.origin);
    const [[ci, cj, ck], [ri, rj, rk]] = [toPosition(plane, 1, 0), toPosition(plane, 0, 1)]
      .map((position) => toVoxelIndex(volume, position))
      .map(([i, j, k]) => [i - i0, j - j0, k - k0]);
    for (let row = 0; row < size; row++) {
      const i = i0 + row * ri, j = j0 + row * rj, k = k0 + row * rk;
      for (let column = 0; column < size; column++) {
        const value = interpolate(volume, i + column * ci, j + column * cj, k + column * ck);
        if (!Number.isNaN(value)) values[row * size + column] = value;
      }
    }
  }
  return values;
}

function samplePoint(volumes, position) {
  const values = volumes.map((volume) => interpolate(volume, ...toVoxelIndex(volume, position)));
  return values.findLast((value) => !Number.isNaN(value)) ?? NaN;
}

/** Return the segments, as pairs of positions, in which a mask or a mesh meets `plane`. A point is paired with itself. */
function intersectShape(shape, plane) {
  const { normal } = plane.axes, depth = plane.origin[normal];
  const [lower, upper] = shape.bounds;
  if (depth < lower[normal] - SLAB_HALF_WIDTH_MM || depth > upper[normal] + SLAB_HALF_WIDTH_MM) return [];
  return shape.format === "mesh" ? intersectMesh(shape, normal, depth) : traceMask(shape, plane);
}

function intersectMesh({ vertices, cells, cellSize }, normal, depth) {
  const segments = [];
  const getVertex = (index) => Array.from(vertices.subarray(3 * index, 3 * index + 3));
  const halfWidth = cellSize < 3 ? SLAB_HALF_WIDTH_MM : 0;
  for (let start = 0; start < cells.length; start += cellSize) {
    let low = Infinity, high = -Infinity;
    for (let corner = start; corner < start + cellSize; corner++) {
      low = Math.min(low, vertices[3 * cells[corner] + normal]);
      high = Math.max(high, vertices[3 * cells[corner] + normal]);
    }
    if (low > depth + halfWidth || high <= depth - halfWidth) continue;
    const corners = Array.from(cells.subarray(start, start + cellSize), getVertex);
    if (cellSize === 1) segments.push([corners[0], corners[0]]);
    else if (cellSize === 2) segments.push(clipToSlab(corners, normal, depth));
    else segments.push(findCrossings(corners, corners.map((corner) => corner[normal] - depth)));
  }
  return segments;
}

const mixVectors = (first, second, fraction) => first.map((value, axis) => value + fraction * (second[axis] - value));

function clipToSlab([start, end], normal, depth) {
  const rise = end[normal] - start[normal];
  if (rise === 0) return [start, end];
  return [-1, 1].map((side) => mixVectors(start, end, clamp((depth + side * SLAB_HALF_WIDTH_MM - start[normal]) / rise, 0, 1)));
}

/** Return the positions on the edges of the polygon `corners` at which `levels`, one for each corner, cross zero. */
function findCrossings(corners, levels) {
  const crossings = [];
  corners.forEach((corner, index) => {
    const next = (index + 1) % corners.length;
    if (levels[index] > 0 === levels[next] > 0) return;
    crossings.push(mixVectors(corner, corners[next], levels[index] / (levels[index] - levels[next])));
  });
  return crossings;
}

/** Trace the level 0.5 of a mask by marching squares, within the part of `plane` that its bounds cover. */
function traceMask(mask, plane) {
  const [first, second] = mask.bounds.map((corner) => toPlane(plane, corner).map((value) => clamp(value, -1, plane.size)));
  const [left, top] = first.map((value, axis) => Math.floor(Math.min(value, second[axis])));
  const size = 3 + Math.ceil(Math.max(...first.map((value, axis) => Math.abs(value - second[axis]))));
  const lattice = { ...plane, origin: toPosition(plane, left, top), size };
  const values = samplePlane([mask], lattice), segments = [];
  for (let row = 0; row < size - 1; row++) {
    for (let column = 0; column < size - 1; column++) {
      const index = row * size + column;
      const count = (values[index] > 0.5) + (values[index + 1] > 0.5) + (values[index + size] > 0.5) + (values[index + size + 1] > 0.5);
      if (count === 0 || count === 4) continue;
      const offsets = [[0, 0], [1, 0], [1, 1], [0, 1]];
      const crossings = findCrossings(
        offsets.map(([right, down]) => toPosition(lattice, column + right, row + down)),
        offsets.map(([right, down]) => (values[index + right + down * size] || 0) - 0.5),
      );
      segments.push(crossings.slice(0, 2));
      if (crossings.length === 4) segments.push(crossings.slice(2));
    }
  }
  return segments;
}
