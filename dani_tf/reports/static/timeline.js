// The time axis. Each frame is positioned by its time: real scans above the line, simulated ones below.

class Timeline {
  constructor(element, frames, axisName, selectFrame) {
    Object.assign(this, { element, frames, slider: element.querySelector("input") });
    const first = frames[0].time, last = frames.at(-1).time;
    element.hidden = frames.length < 2;
    element.querySelector(".axis-name").textContent = axisName;
    Object.assign(this.slider, { min: first, max: last, ariaLabel: axisName });
    const distance = frame => Math.abs(frame.time - this.slider.valueAsNumber);
    this.slider.oninput = () => selectFrame(frames.indexOf(frames.reduce((a, b) => (distance(b) < distance(a) ? b : a))));
    this.ticks = frames.map((frame, index) => {
      const tick = document.createElement("button");
      Object.assign(tick, { type: "button", tabIndex: -1, title: frame.title, onclick: () => selectFrame(index) });
      tick.className = `tick ${frame.simulated ? "simulated" : "real"}`;
      tick.style.left = `${100 * (frame.time - first) / (last - first || 1)}%`;
      tick.appendChild(document.createElement("span")).textContent = frame.tick;
      return tick;
    });
    element.querySelector(".ticks").replaceChildren(...this.ticks);
  }

  showFrame(index) {
    const frame = this.frames[index];
    this.slider.value = frame.time;
    this.slider.ariaValueText = `${frame.title}, ${frame.simulated ? "simulated" : "real"}`;
    this.ticks.forEach((tick, tickIndex) => tick.classList.toggle("current", tickIndex === index));
    this.hideCrowdedLabels(index);
  }

  // Every frame keeps its tick. The labels of the current frame and of the two ends come first.
  hideCrowdedLabels(current) {
    const labels = this.ticks.map(tick => tick.firstChild), boxes = labels.map(label => label.getBoundingClientRect());
    const visibleBoxes = [];
    for (const index of new Set([current, 0, labels.length - 1, ...labels.keys()])) {
      const box = boxes[index];
      const isClear = visibleBoxes.every(other => other.top !== box.top || other.right + 4 < box.left || box.right + 4 < other.left);
      labels[index].style.visibility = isClear ? "" : "hidden";
      if (isClear) visibleBoxes.push(box);
    }
  }
}
