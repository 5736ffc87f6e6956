// A volume from reports/viewer/encoding.py: decoding it, and sampling slices of it.
// A point is [right, forward, up] in millimetres. A voxel is [slice, row, column].

const applyAffine = (affine, [a, b, c], shift = 1) => affine.map(row => row[0] * a + row[1] * b + row[2] * c + row[3] * shift);

class Volume {
  constructor(encoded, voxels) {
    Object.assign(this, encoded, { voxels });
  }

  static async decode(encoded) {
    const text = atob(encoded.jpeg ?? encoded.deflated);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const blob = new Blob([bytes]);
    if (encoded.jpeg) return new Volume(encoded, await Volume.decodeMontage(blob, encoded));
    const inflated = new Response(blob.stream().pipeThrough(new DecompressionStream("deflate")));
    return new Volume(encoded, new Uint8Array(await inflated.arrayBuffer()));
  }

  static async decodeMontage(jpeg, { shape: [depth, rows, columns], tileColumns }) {
    const montage = await createImageBitmap(jpeg);
    const { width, height } = montage;
    const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    context.drawImage(montage, 0, 0);
    montage.close();
    const pixels = context.getImageData(0, 0, width, height).data;
    const voxels = new Uint8Array(depth * rows * columns);
    for (let slice = 0, to = 0; slice < depth; slice++) {
      for (let row = 0; row < rows; row++) {
        let from = 4 * ((Math.floor(slice / tileColumns) * rows + row) * width + (slice % tileColumns) * columns);
        for (let column = 0; column < columns; column++, from += 4) voxels[to++] = pixels[from];
      }
    }
    return voxels;
  }

  // The value at each pixel of a view, whose `corner` is a point and whose `right` and `down` are a pixel's steps.
  // It is 0 outside the volume. Labels take the nearest voxel, and images are interpolated.
  sampleSlice({ width, height, corner, right, down }) {
    const { voxels, scale, zeroPoint, shape: [depth, rows, columns] } = this;
    const start = applyAffine(this.toVoxels, corner);
    const [columnStep, rowStep] = [right, down].map(step => applyAffine(this.toVoxels, step, 0));
    if (depth === 1) start[0] = columnStep[0] = rowStep[0] = 0;
    const values = new Float32Array(width * height);
    for (let y = 0, pixel = 0; y < height; y++) {
      let s = start[0] + y * rowStep[0], r = start[1] + y * rowStep[1], c = start[2] + y * rowStep[2];
      for (let x = 0; x < width; x++, pixel++, s += columnStep[0], r += columnStep[1], c += columnStep[2]) {
        if (s < -0.5 || r < -0.5 || c < -0.5 || s >= depth - 0.5 || r >= rows - 0.5 || c >= columns - 0.5) continue;
        const level = this.jpeg ? this.interpolateTrilinear(s, r, c) : voxels[((s + 0.5 | 0) * rows + (r + 0.5 | 0)) * columns + (c + 0.5 | 0)];
        values[pixel] = (level - zeroPoint) * scale;
      }
    }
    return values;
  }

  // Trilinear interpolation. Within half a voxel of the volume's edge, the edge's own value holds.
  interpolateTrilinear(s, r, c) {
    const { voxels, shape } = this;
    const slice = s | 0, row = r | 0, column = c | 0;
    const nextSlice = s > 0 && slice + 1 < shape[0] ? shape[1] * shape[2] : 0;
    const nextRow = r > 0 && row + 1 < shape[1] ? shape[2] : 0;
    const nextColumn = c > 0 && column + 1 < shape[2] ? 1 : 0;
    const first = (slice * shape[1] + row) * shape[2] + column;
    let sum = 0;
    for (let corner = 0; corner < 4; corner++) {
      const index = first + (corner & 2 ? nextSlice : 0) + (corner & 1 ? nextRow : 0);
      const weight = (corner & 2 ? s - slice : 1 - s + slice) * (corner & 1 ? r - row : 1 - r + row);
      sum += weight * (voxels[index] + (c - column) * (voxels[index + nextColumn] - voxels[index]));
    }
    return sum;
  }

  sampleAt(point) {
    return this.sampleSlice({ width: 1, height: 1, corner: point, right: [0, 0, 0], down: [0, 0, 0] })[0];
  }

  // The points of the voxels whose label is `isSelected`, looking at every `stride`th along each axis.
  // With a `depth`, only those that have the same choice that many voxels away on all sides.
  findPoints(isSelected, { stride = 1, depth = 0 } = {}) {
    const { voxels, shape: [slices, rows, columns] } = this;
    const steps = [1, columns, slices > 1 ? rows * columns : 0].flatMap(step => [step * depth, -step * depth]);
    const points = [];
    for (let s = 0; s < slices; s += stride) {
      for (let r = 0; r < rows; r += stride) {
        for (let c = 0; c < columns; c += stride) {
          const index = (s * rows + r) * columns + c;
          if (isSelected[voxels[index]] && steps.every(step => isSelected[voxels[index + step]])) points.push(applyAffine(this.toMillimetres, [s, r, c]));
        }
      }
    }
    return points;
  }

  // The lowest and the highest point of anything that has a label.
  computeExtent() {
    const points = this.findPoints(new Uint8Array(256).fill(1, 1), { stride: this.voxels.length > 1e6 ? 3 : 1 });
    return [Math.min, Math.max].map(pick => [0, 1, 2].map(axis => points.reduce((best, point) => pick(best, point[axis]), points[0][axis])));
  }

  // A point well inside a region, and near its centroid. The centroid itself lies outside a curved region.
  findInteriorPoint(isSelected) {
    for (const search of [{ stride: 3, depth: 2 }, { stride: 2, depth: 1 }, {}]) {
      const points = this.findPoints(isSelected, search);
      if (points.length < (search.depth ? 20 : 1)) continue;
      const centroid = [0, 1, 2].map(axis => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
      const distance = point => Math.hypot(point[0] - centroid[0], point[1] - centroid[1], point[2] - centroid[2]);
      return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    }
    return null;
  }
}
