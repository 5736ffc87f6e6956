// What the mouse and the keyboard do to a Viewer.

function listenToViewer(viewer) {
  const { part } = viewer;
  for (const name of ["change", "labels", "crosshair"]) part(name).onchange = () => viewer.setState({ [name]: part(name).checked });
  part("plane").onchange = () => viewer.setState({ plane: part("plane").value });
  part("target").onchange = () => viewer.goTo(part("target").value);
  part("zoom-in").onclick = () => viewer.zoomBy(ZOOM_STEP);
  part("zoom-out").onclick = () => viewer.zoomBy(1 / ZOOM_STEP);
  part("play").onclick = () => viewer.setPlaying();
  part("slices").querySelectorAll("input").forEach((slider, index) => {
    const axis = PLANES[index].through;
    slider.oninput = () => viewer.moveBy(axis, viewer.extent[0][axis] + slider.valueAsNumber - viewer.state.cursor[axis]);
  });
  document.addEventListener("keydown", event => {
    const action = !event.defaultPrevented && viewer.state && getPageAction(viewer, event);
    if (!action) return;
    event.preventDefault();
    action();
  });
  document.addEventListener("click", event => {
    const region = event.target.closest("[data-region]")?.dataset.region;
    if (!region || !viewer.state) return;
    viewer.goTo(region);
    viewer.root.scrollIntoView();
    viewer.panes[0].element.focus({ preventScroll: true });
  });
  // After Back or Forward, a browser may put old values into the controls.
  for (const name of ["pageshow", "resize"]) window.addEventListener(name, () => viewer.setState({}));
}

// What a key does anywhere on the page, unless it is in a control that has a use for it.
function getPageAction(viewer, { key, target, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey || altKey || target.matches("select, textarea")) return null;
  const { part } = viewer, isOnAxis = target === viewer.timeline.slider;
  if (key.startsWith("Arrow") && target.matches("[type=range]") && !isOnAxis) return null;
  const press = name => !part(name).closest("[hidden]") && (() => part(name).click());
  const step = count => viewer.frames.length > 1 && (() => viewer.stepFrame(count));
  return {
    arrowleft: step(-1), arrowright: step(1), arrowdown: isOnAxis && step(-1), arrowup: isOnAxis && step(1),
    p: press("play"), c: press("change"), l: press("labels"), x: press("crosshair"),
    "+": press("zoom-in"), "=": press("zoom-in"), "-": press("zoom-out"), 0: () => viewer.zoomBy(0),
    g: () => part("target").focus(),
  }[key.toLowerCase()];
}

function listenToPane(viewer, pane) {
  const { element, canvas, plane: { across, up, through } } = pane;
  const moveCursor = event => viewer.moveTo(pane.getPointAt(event.offsetX, event.offsetY));
  canvas.onpointerdown = event => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    moveCursor(event);
  };
  canvas.onpointermove = event => { if (canvas.hasPointerCapture(event.pointerId)) moveCursor(event); };
  // The wheel goes on scrolling the page until a pane has been clicked.
  element.addEventListener("wheel", event => {
    if (event.ctrlKey) viewer.zoomBy(Math.exp(-clamp(event.deltaY, -30, 30) / 100));
    else if (document.activeElement === element && !viewer.isSingleSlice) viewer.moveBy(through, -Math.sign(event.deltaY));
    else return;
    event.preventDefault();
  }, { passive: false });
  element.onkeydown = event => {
    const moves = event.shiftKey
      ? { ArrowLeft: [across, -1], ArrowRight: [across, 1], ArrowDown: [up, -1], ArrowUp: [up, 1] }
      : { ArrowDown: [through, -1], ArrowUp: [through, 1], PageDown: [through, -10], PageUp: [through, 10] };
    if (!moves[event.key]) return;
    event.preventDefault();
    viewer.moveBy(...moves[event.key]);
  };
}
