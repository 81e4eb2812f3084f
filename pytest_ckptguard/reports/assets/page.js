"use strict";
// Names and messages come from checkpoints, so they enter the page as text nodes only.

const BATCH = 100; // cases that are drawn at a time
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const cases = unpack();
const cells = [...document.querySelectorAll("#map button")];
const EVERYTHING = { title: "All families", has: () => true, cell: null };
let selection = EVERYTHING;
let listed = [];

function unpack() {
  const text = (position) => data.strings[position];
  const outcomes = data.outcomes.map(([verdict, said, site, kept, gap, known]) => (
    { verdict: text(verdict), said: text(said), site: text(site), kept: text(kept), gap, known }
  ));
  const unpacked = data.cases.map(([normal, optimized, differs, ...names], position) => {
    const [family, group, id, description] = names.map(text);
    const results = [normal, optimized].flatMap((result, mode) => (
      result ? [{ ...outcomes[result[0]], mode: data.modes[mode], command: text(result[1]) + text(result[2]) }] : []
    ));
    const isNew = results.some((result) => result.gap && !result.known);
    const urgency = 4 * isNew + 2 * differs + results.some((result) => result.gap);
    return { position, family, group, id, description, results, differs, isNew, urgency };
  });
  return unpacked.sort((first, second) => second.urgency - first.urgency);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function withCode(sentence) {
  return sentence.split("`").map((part, number) => (number % 2 ? element("code", "", part) : part));
}

function searchText(entry) {
  entry.searchText ??= [entry.family, entry.id, entry.description]
    .concat(entry.results.flatMap((result) => [result.verdict, result.said, result.site])).join(" ").toLowerCase();
  return entry.searchText;
}

function isShown(entry, show) {
  if (show === "all") return true;
  if (show === "new") return entry.isNew;
  if (show === "differs") return entry.differs;
  return entry.results.some((result) => result.verdict === show);
}

function update() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const show = byId("show").value;
  const matching = cases.filter((entry) => (
    isShown(entry, show) && words.every((word) => searchText(entry).includes(word))
  ));
  narrowMap(matching, words, show);
  listed = matching.filter(selection.has);
  const total = cases.filter(selection.has).length;
  const share = listed.length < total ? `${listed.length.toLocaleString("en")} of ` : "";
  byId("panel-title").textContent = `${selection.title}: ${share}${total.toLocaleString("en")} case${total === 1 ? "" : "s"}`;
  const notes = selection.cell?.parentElement.querySelectorAll("p") ?? [];
  byId("notes").replaceChildren(...[...notes].map((note) => element("p", "", note.textContent)));
  byId("cases").replaceChildren();
  byId("panel").scrollTop = 0;
  drawMore();
  byId("cases").firstChild?.toggleAttribute("open", true);
}

function narrowMap(matching, words, show) {
  const found = new Set(matching.map((entry) => `${entry.family}\n${entry.group}`));
  for (const row of byId("map").tBodies[0].rows) {
    const family = row.dataset.family;
    // A family with no case can still be found by its name.
    const named = show === "all" && words.every((word) => family.toLowerCase().includes(word));
    const buttons = [...row.querySelectorAll("button")];
    const unmatched = buttons.filter((cell) => (
      cell.classList.toggle("unmatched", !named && !found.has(`${family}\n${cell.dataset.group}`))
    ));
    row.hidden = unmatched.length === buttons.length;
  }
  const visible = cells.filter((cell) => !cell.closest("tr").hidden);
  makeTabStop(visible.includes(selection.cell) ? selection.cell : visible[0]);
}

function drawMore() {
  const drawn = byId("cases").childElementCount;
  const batch = listed.slice(drawn, drawn + BATCH).map(drawCase);
  byId("cases").append(...batch);
  byId("more").hidden = drawn + BATCH >= listed.length;
  return batch;
}

function drawCase(entry) {
  const verdicts = entry.results.map((result) => {
    const tolerated = ["rejected", "loaded"].includes(result.verdict) ? "clean" : "partial";
    const style = result.known ? "known" : result.gap ? "heat3" : tolerated;
    return element("span", style, `${result.mode}: ${result.verdict}${result.known ? " (known)" : result.gap ? " (gap)" : ""}`);
  });
  const name = element("code", "", selection.cell ? entry.id : `${entry.family} ${entry.id}`);
  const summary = element("summary", "", name, element("span", "verdicts", ...verdicts));
  return element("details", "", summary, element("p", "", entry.description), ...entry.results.map(drawResult));
}

function drawResult(result) {
  const command = element("code", "command", result.command);
  const copy = element("button", "copy", "Copy");
  copy.addEventListener("click", async () => {
    getSelection().selectAllChildren(command); // where the clipboard is closed to the page, Ctrl-C still works
    copy.textContent = await navigator.clipboard?.writeText(result.command).then(() => "Copied", () => null) ?? "Selected";
  });
  const site = result.site ? [" at ", element("code", "", result.site)] : [];
  return element("div", "outcome", ...[
    element("p", "", element("b", "", `${result.mode}: ${result.verdict}`), ...site),
    result.said && element("p", "", element("code", "", result.said)),
    result.gap && element("p", "quiet", ...withCode(data.remedies[result.verdict] ?? "")),
    result.kept && element("p", "", "Its files are in ", element("code", "", result.kept)),
    element("div", "rerun", command, copy),
  ].filter(Boolean));
}

function select(chosen) {
  selection.cell?.removeAttribute("aria-current");
  selection = chosen;
  selection.cell?.setAttribute("aria-current", "true");
  update();
}

function clearFilters() {
  byId("filter").value = "";
  byId("show").value = "all";
}

// The whole map is one stop of the Tab key; the arrow keys move within it.
function makeTabStop(stop) {
  for (const cell of cells) cell.tabIndex = cell === stop ? 0 : -1;
}

byId("map").addEventListener("keydown", (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  const rows = [...byId("map").tBodies[0].rows].filter((row) => !row.hidden);
  const row = rows[rows.indexOf(event.target.closest("tr")) + step[0]];
  const next = row?.cells[event.target.closest("td").cellIndex + step[1]]?.querySelector("button");
  if (next) {
    makeTabStop(next);
    next.focus();
  }
});

for (const cell of cells) {
  const [family, group] = [cell.closest("tr").dataset.family, cell.dataset.group];
  cell.title = cell.getAttribute("aria-label");
  cell.addEventListener("click", () => {
    select({ title: `${family}, ${group}`, has: (entry) => entry.family === family && entry.group === group, cell });
    byId("panel").scrollIntoView({ block: "nearest" });
  });
}

document.querySelectorAll(".place").forEach((button, number) => {
  button.addEventListener("click", () => {
    const members = new Set(data.places[number]);
    clearFilters();
    select({ title: button.textContent, has: (entry) => members.has(entry.position), cell: null });
    byId("panel").focus();
  });
});

byId("filter").addEventListener("input", update);
byId("show").addEventListener("change", update);
byId("more").addEventListener("click", () => drawMore()[0].firstChild.focus());
byId("reset").addEventListener("click", () => {
  clearFilters();
  select(EVERYTHING);
});
update();
