// The QC page: opening a scan in the viewer, and gathering the flags that leave the checked scans out.

for (const button of document.querySelectorAll("[data-scene]")) {
  button.onclick = () => {
    viewer.openScene(JSON.parse(document.getElementById(button.dataset.scene).textContent));
    viewer.root.scrollIntoView();
    viewer.enqueueJob(() => viewer.panes[0].element.focus({ preventScroll: true }));
  };
}

function showFlags() {
  const checkedFlags = [...document.querySelectorAll(".scan input:checked")].map(box => box.value);
  const flags = document.getElementById("flags");
  flags.textContent = checkedFlags.join(" ");
  flags.parentElement.hidden = !checkedFlags.length;
}
document.addEventListener("change", showFlags);
// After Back or Forward, a browser puts the ticks back only once the page is showing.
window.addEventListener("pageshow", () => setTimeout(showFlags));
