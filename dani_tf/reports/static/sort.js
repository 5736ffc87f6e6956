// A click on a column's heading sorts a table by it, and a second click turns the order round.
// A cell counts as the number that it starts with, or else as text. Empty cells stay last.

for (const table of document.querySelectorAll("table.sortable")) {
  const headings = table.tHead.querySelectorAll("tr:last-child th"), body = table.tBodies[0];
  const texts = new Intl.Collator(undefined, { numeric: true });
  headings.forEach((heading, column) => {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.append(...heading.childNodes);
    heading.append(button);
    const isText = column === 0 || heading.classList.contains("text");
    button.onclick = () => {
      const direction = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach(other => { other.ariaSort = null; });
      heading.ariaSort = direction > 0 ? "ascending" : "descending";
      const entries = [...body.rows].map(row => {
        const text = row.cells[column].firstChild?.textContent.trim() ?? "", value = isText ? text : parseFloat(text);
        return { row, value, isEmpty: value === "" || Number.isNaN(value) };
      });
      const compare = (a, b) => (isText ? texts.compare(a.value, b.value) : a.value - b.value || 0);
      entries.sort((a, b) => a.isEmpty - b.isEmpty || direction * compare(a, b));
      body.replaceChildren();
      for (const { row } of entries) body.append(row);
    };
  });
}
