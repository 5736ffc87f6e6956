// The viewer of a scene from reports/viewer/scene.py. All that it shows follows from `state`, and `drawPanes` sets
// the controls from that too, so they cannot disagree with the image.

const MAX_ZOOM = 8, ZOOM_STEP = Math.SQRT2, PLAY_MILLISECONDS = 600, BORDER_MM = 14;
// Anything darker, where white matter is 1, is background.
const BACKGROUND_THRESHOLD = 0.05;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Viewer {
  constructor(root) {
    this.root = root;
    this.part = name => root.querySelector(`[data-part="${name}"]`);
    this.pending = 0;
    listenToViewer(this);
  }

  // Runs one job after another. The viewer is marked as busy until the last has ended.
  enqueueJob(job) {
    this.pending++;
    this.root.ariaBusy = "true";
    this.work = Promise.resolve(this.work).then(job).catch(error => {
      this.part("readout").textContent = `The brain cannot be shown (${error.message}). Try a newer browser.`;
      reportError(error);
    }).then(() => { this.root.ariaBusy = String(--this.pending > 0); });
  }

  openScene(scene) {
    this.enqueueJob(async () => {
      this.setPlaying(false);
      this.labels = await Volume.decode(scene.labels);
      Object.assign(this, { scene, images: [], extent: this.labels.computeExtent(), isSingleSlice: scene.labels.shape[0] === 1 });
      // Through the ventricles and the hippocampi, and just off the midline.
      const cursor = this.getPointAtFractions([0.44, 0.5, 0.56]);
      this.state = {
        frame: scene.initialFrame, cursor, centre: cursor, zoom: 1, target: "", plane: this.isSingleSlice ? "Axial" : "",
        change: Boolean(scene.overlay), labels: !scene.overlay && !scene.locations.length, crosshair: !this.isSingleSlice,
      };
      this.timeline = new Timeline(this.part("timeline"), this.frames, scene.axis, frame => this.setState({ frame }));
      this.fillControls();
      this.goTo(scene.locations[0]?.title ?? scene.initialRegion);
      await this.drawPanes();
    });
  }

  get frames() { return this.scene.series[0].frames; }

  getPointAtFractions(fractions) {
    const [low, high] = this.extent;
    return fractions.map((fraction, axis) => low[axis] + fraction * (high[axis] - low[axis]));
  }

  // Changes that come faster than they can be drawn are drawn together.
  setState(changes) {
    if (!this.state) return;
    Object.assign(this.state, changes);
    if (this.isDrawQueued) return;
    this.isDrawQueued = true;
    this.enqueueJob(() => {
      this.isDrawQueued = false;
      return this.drawPanes();
    });
  }

  moveTo(point, { follow = false } = {}) {
    const [low, high] = this.extent;
    const cursor = point.map((mm, axis) => clamp(mm, low[axis] - 3, high[axis] + 3));
    this.setState(follow ? { cursor, centre: cursor } : { cursor });
  }

  moveBy(axis, mm) {
    if (this.isSingleSlice && axis === 2) return;
    this.moveTo(this.state.cursor.map((value, index) => value + (index === axis) * mm), { follow: true });
  }

  // `target` is the name of a region or the title of a point.
  goTo(target) {
    const region = this.scene.regions.find(({ name }) => name === target);
    const point = region ? this.labels.findInteriorPoint(buildLabelLookup(region)) : this.scene.locations.find(({ title }) => title === target)?.point;
    this.setState(point ? { target, cursor: point, centre: point } : { target: "" });
  }

  zoomBy(factor) {
    this.setState({ zoom: clamp(this.state.zoom * factor, 1, MAX_ZOOM), centre: this.state.cursor });
  }

  stepFrame(step) {
    this.setState({ frame: clamp(this.state.frame + step, 0, this.frames.length - 1) });
  }

  setPlaying(shouldPlay = !this.timer) {
    clearInterval(this.timer);
    const next = () => this.setState({ frame: (this.state.frame + 1) % this.frames.length });
    this.timer = shouldPlay ? setInterval(next, PLAY_MILLISECONDS) : null;
    this.part("play").textContent = shouldPlay ? "Pause" : "Play";
  }

  fillControls() {
    const { regions, locations, overlay, labelsNote } = this.scene;
    this.part("target").replaceChildren(
      new Option("Choose a region", ""),
      ...locations.map(({ title }) => new Option(`⚠ ${title}`, title)),
      ...regions.map(({ title, name }) => new Option(title, name)),
    );
    this.part("change").parentElement.hidden = !overlay;
    this.part("plane").parentElement.hidden = this.part("slices").hidden = this.isSingleSlice;
    this.part("labels-note").textContent = labelsNote;
    if (overlay) {
      this.part("key-title").textContent = overlay.title;
      this.part("key-low").textContent = `${overlay.low} −${overlay.limit}%`;
      this.part("key-high").textContent = `+${overlay.limit}% ${overlay.high}`;
    }
    this.layoutPlane = null;
  }

  // A figure for each series, with a pane for each plane that is shown.
  buildLayout() {
    const { series } = this.scene, planes = PLANES.filter(({ name }) => !this.state.plane || name === this.state.plane);
    const copy = name => this.part(name).content.firstElementChild.cloneNode(true);
    const stage = this.part("stage");
    stage.className = `stage ${planes.length === 1 ? "single" : series.length > 2 ? "columns" : "rows"}`;
    stage.replaceChildren(...series.map(() => copy("figure-template")));
    this.panes = series.flatMap((_, index) => planes.map(plane => {
      const element = stage.children[index].querySelector(".panes").appendChild(copy("pane-template"));
      element.ariaLabel = this.isSingleSlice ? "The slice" : `${plane.name} slice`;
      // A lone slice may lie in any plane, whatever its header says.
      element.querySelectorAll(".mark").forEach((mark, side) => { mark.textContent = this.isSingleSlice ? "" : plane.marks[side]; });
      return new Pane(element, plane, index);
    }));
    this.panes.forEach(pane => listenToPane(this, pane));
    this.layoutPlane = this.state.plane;
  }

  async drawPanes() {
    const { overlay, series, images } = this.scene, { frame } = this.state;
    const frames = series.map(entry => entry.frames[frame]);
    for (const number of [...frames.flatMap(entry => [entry.image, entry.delta]), overlay?.percents, overlay?.reference]) {
      if (images[number]) this.images[number] ??= await Volume.decode(images[number]);
    }
    // Another frame was selected meanwhile, and its drawing is in the queue.
    if (frame !== this.state.frame) return;
    if (this.layoutPlane !== this.state.plane) this.buildLayout();
    const region = this.scene.regions.find(({ name }) => name === this.state.target);
    this.showControls();
    this.showCaptions(frames, region);
    this.positionPanes();
    // What-ifs share their scan and their labels, which are sampled once.
    const slices = {};
    for (const pane of this.panes) {
      const { plane, view } = pane, volume = number => (number === "labels" ? this.labels : this.images[number]);
      const getSlice = number => (slices[[number, plane.name, view.width, view.height]] ??= volume(number).sampleSlice(view));
      pane.paintLayers({
        ...this.buildLayers(frames[pane.seriesIndex], getSlice), labels: getSlice("labels"),
        colours: this.state.labels && this.scene.colours, outlined: region && buildLabelLookup(region),
      });
      if (this.state.crosshair) pane.drawCrosshair(this.state.cursor);
    }
  }

  // A frame's brightness, and its change as a fraction of the scale's limit. `getSlice` gives the values of an image by number.
  buildLayers(frame, getSlice) {
    const { overlay } = this.scene, scan = getSlice(frame.image), delta = frame.delta === null ? null : getSlice(frame.delta);
    const image = delta ? scan.map((value, pixel) => value + delta[pixel]) : scan;
    if (!this.state.change) return { image };
    const labels = getSlice("labels"), hasMap = overlay.percents !== null, other = getSlice(hasMap ? overlay.percents : overlay.reference);
    const change = new Float32Array(image.length);
    for (let pixel = 0; pixel < image.length; pixel++) {
      // An earlier scan has a mask of its own, and beyond that there is nothing to compare.
      if (!labels[pixel] || !(hasMap || delta || scan[pixel] > BACKGROUND_THRESHOLD)) continue;
      change[pixel] = (hasMap ? other[pixel] : 100 * (image[pixel] - other[pixel])) / overlay.limit;
    }
    return { image, change };
  }

  // All panes have one scale, at which the whole brain fits when not zoomed.
  positionPanes() {
    const [low, high] = this.extent, { cursor, centre, zoom } = this.state;
    const size = axis => high[axis] - low[axis] + BORDER_MM;
    const fitMm = Math.max(...this.panes.flatMap(({ plane, canvas }) =>
      [size(plane.across) / (canvas.clientWidth || 1), size(plane.up) / (canvas.clientHeight || 1)]));
    for (const pane of this.panes) {
      const pixels = { [pane.plane.across]: pane.canvas.clientWidth, [pane.plane.up]: pane.canvas.clientHeight };
      const middle = this.getPointAtFractions([0.5, 0.5, 0.5]).map((mm, axis) => {
        const maxOffset = Math.max(size(axis) - (pixels[axis] ?? 0) * fitMm / zoom, 0) / 2;
        return clamp(centre[axis], mm - maxOffset, mm + maxOffset);
      });
      pane.setView(cursor, middle, fitMm / zoom);
    }
  }

  showControls() {
    const { state, part } = this;
    for (const name of ["change", "labels", "crosshair"]) part(name).checked = state[name];
    for (const name of ["target", "plane"]) part(name).value = state[name];
    part("zoom").textContent = `${state.zoom.toFixed(1)}×`;
    part("key").hidden = !state.change;
    part("labels-note").hidden = !(state.labels || state.target);
    part("slices").querySelectorAll("input").forEach((slider, index) => {
      const axis = PLANES[index].through, [low, high] = this.extent;
      Object.assign(slider, { min: 0, max: Math.round(high[axis] - low[axis]), value: Math.round(state.cursor[axis] - low[axis]) });
    });
    this.timeline.showFrame(state.frame);
  }

  showCaptions(frames, region) {
    const { regions, overlay, series } = this.scene, { cursor } = this.state, label = this.labels.sampleAt(cursor);
    // Of the regions that hold the label, the smallest, unless that is only the rest of a larger one.
    const containingRegions = regions.filter(entry => entry.labels.includes(label) && !entry.name.includes("other_"));
    const cursorRegion = containingRegions.reduce((a, b) => (a?.labels.length < b.labels.length ? a : b), null);
    const percents = this.images[overlay?.percents];
    const local = percents && label ? `. The map here: ${formatMapValue(percents.sampleAt(cursor), overlay.limit)}` : "";
    this.part("readout").textContent = `At the cross: ${cursorRegion?.title ?? (label ? "CSF" : "outside the brain")}${local}`;
    this.part("stage").querySelectorAll("figcaption").forEach((caption, index) => {
      const frame = frames[index], [badge, title, figure] = caption.children, captionRegion = region ?? cursorRegion;
      badge.textContent = frame.simulated ? "Simulated" : "Real scan";
      badge.hidden = frame.simulated === null;
      badge.className = `badge ${frame.simulated ? "simulated" : "real"}`;
      title.textContent = [frame.title, frame.delta !== null && series[index].title].filter(Boolean).join(" · ");
      figure.textContent = frame.captions[captionRegion?.name] ? `${captionRegion.title}: ${frame.captions[captionRegion.name]}` : "";
    });
  }
}

function buildLabelLookup(region) {
  const table = new Uint8Array(256);
  for (const label of region.labels) table[label] = 1;
  return table;
}

// A map is stored only a little past its scale, so no more is said of a value beyond that.
function formatMapValue(percent, limit) {
  const format = { signDisplay: "exceptZero", minimumFractionDigits: 1, maximumFractionDigits: 1 };
  return `${Math.abs(percent) > limit ? "beyond" : "about"} ${clamp(percent, -limit, limit).toLocaleString("en", format)}%`;
}
