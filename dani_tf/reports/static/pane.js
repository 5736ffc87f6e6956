// One slice on the screen: where its pixels lie in the head, and how they are coloured.

// `across` and `up` are the axes that lie in the plane, and `through` is the one that it moves along.
// `marks` name the left, right, top and bottom of the image.
const PLANES = [
  { name: "Axial", across: 0, up: 1, through: 2, marks: "LRAP" },
  { name: "Coronal", across: 0, up: 2, through: 1, marks: "LRSI" },
  { name: "Sagittal", across: 1, up: 2, through: 0, marks: "PASI" },
];
// These match reports/raster.py, analysis/brain_crop.py and the key in viewer.css.
const MAX_DISPLAY_INTENSITY = 1.2, LOSS = [255, 90, 30], GAIN = [50, 150, 255];
const OUTLINE = [255, 235, 60], LABEL_TINT = 0.4;

class Pane {
  constructor(element, plane, seriesIndex) {
    Object.assign(this, { element, plane, seriesIndex, canvas: element.querySelector("canvas") });
  }

  // Select the slice through `cursor`, with `centre` in the middle of the image.
  setView(cursor, centre, pixelMm) {
    const { across, up, through } = this.plane;
    const width = Math.max(this.canvas.clientWidth, 1), height = Math.max(this.canvas.clientHeight, 1);
    const corner = [], right = [0, 0, 0], down = [0, 0, 0];
    corner[across] = centre[across] - pixelMm * (width - 1) / 2;
    corner[up] = centre[up] + pixelMm * (height - 1) / 2;
    corner[through] = cursor[through];
    right[across] = pixelMm;
    down[up] = -pixelMm;
    this.view = { width, height, corner, right, down, pixelMm };
  }

  getPointAt(x, y) {
    const { corner, right, down } = this.view;
    return corner.map((start, axis) => start + (x - 0.5) * right[axis] + (y - 0.5) * down[axis]);
  }

  getPixelAt(point) {
    const { corner, pixelMm } = this.view, { across, up } = this.plane;
    return [(point[across] - corner[across]) / pixelMm + 0.5, (corner[up] - point[up]) / pixelMm + 0.5];
  }

  // Each layer has a value for each pixel. `change` is from -1 to 1 across its scale.
  // `colours` tints every label, and `outlined` chooses labels to draw a line round. Only `image` is needed.
  paintLayers({ image, change, labels, colours, outlined }) {
    const { width, height } = this.view;
    const imageData = new ImageData(width, height), pixels = imageData.data;
    for (let pixel = 0; pixel < image.length; pixel++) {
      const grey = Math.min(Math.max(image[pixel] / MAX_DISPLAY_INTENSITY, 0), 1) * (change ? 215 : 255);
      const label = labels[pixel];
      const strength = change ? Math.min(Math.abs(change[pixel]), 1) : 0;
      const tint = change && change[pixel] < 0 ? LOSS : GAIN;
      const isEdge = outlined?.[label] && !(outlined[labels[pixel - 1]] && outlined[labels[pixel + 1]] &&
        outlined[labels[pixel - width]] && outlined[labels[pixel + width]]);
      for (let channel = 0; channel < 3; channel++) {
        const under = colours && label ? grey + LABEL_TINT * (colours[3 * label + channel] - grey) : grey;
        pixels[4 * pixel + channel] = isEdge ? OUTLINE[channel] : under + strength * (tint[channel] - under);
      }
      pixels[4 * pixel + 3] = 255;
    }
    Object.assign(this.canvas, { width, height });
    this.canvas.getContext("2d").putImageData(imageData, 0, 0);
    this.showRuler();
  }

  showRuler() {
    const { width, pixelMm } = this.view;
    const mm = [50, 20, 10, 5, 2].find(length => length / pixelMm < width / 5) ?? 1;
    const ruler = this.element.querySelector(".ruler");
    ruler.style.width = `${mm / pixelMm}px`;
    ruler.textContent = `${mm} mm`;
  }

  // The lines stop short of the point itself, so that they do not hide it.
  drawCrosshair(point) {
    const [x, y] = this.getPixelAt(point).map(value => Math.floor(value) + 0.5);
    const context = this.canvas.getContext("2d"), gap = 9, far = 5000;
    context.strokeStyle = "rgba(110, 255, 170, 0.55)";
    for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
      context.moveTo(x + gap * dx, y + gap * dy);
      context.lineTo(x + far * dx, y + far * dy);
    }
    context.stroke();
  }
}
