"use strict";
// The page is drawn from one state, which the URL's fragment holds, so that a view can be sent to someone else.
// Names and messages come from checkpoints, so they enter the page as text nodes only.

const BATCH = 100; // cases that are drawn at a time
const FEW_PLACES = 8;
const NOTHING_CHOSEN = { family: "", filter: "", cause: "", place: "", group: "", show: "" };
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const causes = [...document.querySelectorAll("#causes details")];
const mapRows = [...byId("map").tBodies[0].rows];
const cells = [...document.querySelectorAll("#map button")];
const wholeTitle = byId("to-do-title").textContent;
const cases = unpack();
let state = NOTHING_CHOSEN;
let listed = [];

function unpack() {
  const text = (position) => data.strings[position];
  const outcomes = data.outcomes.map((fields) => {
    const [verdict, error, said, where, kept] = fields.slice(0, 5).map(text);
    return { verdict, error, said, where, kept, cause: causes[fields[5]], gap: fields[5] !== null, known: fields[6] };
  });
  const unpacked = data.cases.map(([normal, optimized, differs, ...names]) => {
    const [family, group, id, subject, description] = names.map(text);
    const isSame = normal && optimized && normal[0] === optimized[0];
    const modes = isSame ? ["both modes"] : data.modes;
    const results = (isSame ? [normal] : [normal, optimized]).flatMap((result, mode) => (
      result ? [{ ...outcomes[result[0]], mode: modes[mode], command: text(result[1]) + text(result[2]) }] : []
    ));
    const isNew = results.some((result) => result.gap && !result.known);
    const urgency = 2 * isNew + results.some((result) => result.gap);
    return { family, group, id, subject, description, results, differs, isNew, urgency };
  });
  return unpacked.sort((first, second) => second.urgency - first.urgency);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function link(label, action) {
  const button = element("button", "link", label);
  button.addEventListener("click", action);
  return button;
}

function counted(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

// Returns [key, members] pairs, the largest group first.
function grouped(members, keyOf) {
  const groups = new Map();
  for (const member of members) {
    const key = keyOf(member);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(member);
  }
  return [...groups].sort((first, second) => second[1].length - first[1].length);
}

// The state

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(Object.keys(NOTHING_CHOSEN).map((key) => [key, given.get(key) ?? ""]));
  // A link may come from the report of another run.
  if (!causes.some((cause) => cause.dataset.cause === state.cause)) state.cause = "";
  if (![...byId("show").options].some((option) => option.value === state.show)) state.show = "";
  draw();
}

function choose(changes, isTyping = false) {
  state = { ...state, ...changes };
  const fragment = new URLSearchParams(Object.entries(state).filter(([, value]) => value));
  history[isTyping ? "replaceState" : "pushState"](null, "", `#${fragment}`);
  draw();
}

function draw() {
  for (const control of ["family", "filter", "show"]) {
    if (byId(control).value !== state[control]) byId(control).value = state[control];
  }
  const words = state.filter.toLowerCase().split(/\s+/).filter(Boolean);
  const found = cases.filter((entry) => words.every((word) => searchText(entry).includes(word)));
  const ofFamily = found.filter((entry) => !state.family || entry.family === state.family);
  drawCauses(ofFamily);
  drawFamilies();
  drawMap(found.filter(isShown), words);
  drawPanel(ofFamily.filter(isShown));
}

function searchText(entry) {
  entry.searchText ??= [entry.family, entry.id, entry.description]
    .concat(entry.results.flatMap((result) => [result.verdict, result.said, result.where])).join(" ").toLowerCase();
  return entry.searchText;
}

function isShown(entry) {
  if (state.show === "new") return entry.isNew;
  if (state.show === "differs") return entry.differs;
  return !state.show || entry.results.some((result) => result.verdict === state.show);
}

// The list of causes

// A gap that both modes have counts once: as the normal mode has it, unless only the twin's is new.
function gapsOf(entry) {
  const gaps = entry.results.filter((result) => result.gap).sort((first, second) => first.known - second.known);
  return (gaps[0]?.cause === gaps[1]?.cause ? gaps.slice(0, 1) : gaps).map((result) => ({ entry, result }));
}

function drawCauses(entries) {
  const byCause = new Map(grouped(entries.flatMap((entry) => entry.gaps ??= gapsOf(entry)), (gap) => gap.result.cause));
  const rows = causes.map((cause) => {
    const gaps = byCause.get(cause) ?? [];
    return { cause, gaps, fresh: gaps.filter((gap) => !gap.result.known) };
  }).sort((first, second) => second.fresh.length - first.fresh.length || second.gaps.length - first.gaps.length);
  const most = Math.max(...rows.map((row) => row.gaps.length));
  rows.forEach(({ cause, gaps, fresh }, rank) => {
    const item = cause.parentElement;
    if (byId("causes").children[rank] !== item) byId("causes").children[rank].before(item);
    item.hidden = !gaps.length;
    cause.open = cause.dataset.cause === state.cause;
    cause.querySelector(".extent").textContent = extent(gaps, fresh.length);
    cause.querySelector(".bar i").style.width = `${100 * gaps.length / most}%`;
    cause.querySelector(".bar i").classList.toggle("old", !fresh.length);
    cause.querySelector(".facts").replaceChildren(...(cause.open && gaps.length ? facts(fresh.length ? fresh : gaps) : []));
  });
  const scope = [state.family, state.filter && `"${state.filter}"`].filter(Boolean).join(", ");
  const gaps = counted(entries.filter((entry) => entry.gaps.length).length, "gap");
  const size = entries.length ? `${gaps}, from ${counted(byCause.size, "cause")}` : "no case";
  byId("to-do-title").textContent = scope ? `${scope}: ${size}` : wholeTitle;
}

function extent(gaps, fresh) {
  const known = gaps.length - fresh;
  const count = known ? `${fresh.toLocaleString("en")} new, ${known.toLocaleString("en")} known` : counted(fresh, "case");
  const families = new Set(gaps.map((gap) => gap.entry.family));
  if (state.family || families.has(data.defaultFamily)) return count;
  return `${count} in ${families.size === 1 ? [...families][0] : counted(families.size, "family", "families")}`;
}

function facts(gaps) {
  const outcomes = grouped(gaps, ({ result }) => result.error || result.verdict);
  const { entry, result } = gaps.find((gap) => !gap.result.error) ?? outcomes[0][1][0];
  const families = grouped(gaps, (gap) => gap.entry.family);
  const rows = {
    Example: [
      element("p", "", entry.family === data.defaultFamily ? "" : `${entry.family}: `, entry.description),
      element("p", "", element("code", "", result.said || result.verdict)),
      commandLine(result.command),
    ],
    Outcomes: [outcomes.map(([outcome, members]) => `${members.length.toLocaleString("en")} ${outcome}`).join(", ")],
    Where: [places(gaps), link(`List ${counted(gaps.length, "case")}`, () => openPanel({ place: "", group: "" }))],
    Families: families.length > 1 && families.flatMap(([family, members]) => [
      link(`${family} (${members.length})`, () => chooseFamily(family)), " ",
    ]),
  };
  return Object.entries(rows).flatMap(([label, content]) => (
    content ? [element("dt", "", label), element("dd", "", ...content)] : []
  ));
}

function places(gaps) {
  const all = grouped(gaps.filter((gap) => gap.result.where), (gap) => gap.result.where);
  const drawPlace = ([where, members]) => {
    const subjects = [...new Set(members.map((gap) => gap.entry.subject))];
    const what = subjects.length > 2 ? `${subjects[0]} and ${subjects.length - 1} more` : subjects.join(", ");
    const button = link(element("code", "", where), () => openPanel({ place: where, group: "" }));
    return element("li", "", element("span", "number", `${members.length}`), element("div", "", button, " ", element("span", "quiet", what)));
  };
  const list = element("ul", "places", ...all.slice(0, FEW_PLACES).map(drawPlace));
  if (all.length > FEW_PLACES) {
    const more = element("li", "", element("span", ""), link(`Show all ${counted(all.length, "place")}`, () => {
      const rest = all.slice(FEW_PLACES).map(drawPlace);
      more.replaceWith(...rest);
      rest[0].querySelector("button").focus();
    }));
    list.append(more);
  }
  return list;
}

function commandLine(text) {
  const command = element("code", "command", text);
  const copy = element("button", "copy", "Copy");
  copy.addEventListener("click", async () => {
    getSelection().selectAllChildren(command); // where the clipboard is closed to the page, Ctrl-C still works
    copy.textContent = await navigator.clipboard?.writeText(text).then(() => "Copied", () => null) ?? "Selected";
  });
  return element("div", "rerun", command, copy);
}

// The families

function chooseFamily(family) {
  choose({ family, group: "", place: "" });
  if (document.activeElement === document.body) byId("family").focus(); // the button that was pressed is gone
}

function drawFamilies() {
  for (const button of document.querySelectorAll("#ranking button")) {
    button.setAttribute("aria-pressed", button.dataset.family === state.family);
  }
  const row = mapRows.find((row) => row.dataset.family === state.family);
  const reason = row ? row.dataset.unchecked : state.family && "this run has no such family";
  byId("family-notes").hidden = !reason;
  byId("family-notes").textContent = reason && `Not checked: ${reason}`;
}

function chosenCell() {
  return cells.find((cell) => cell.dataset.group === state.group && cell.closest("tr").dataset.family === state.family);
}

function drawMap(entries, words) {
  const found = new Set(entries.map((entry) => `${entry.family}\n${entry.group}`));
  const chosen = chosenCell();
  for (const row of mapRows) {
    const family = row.dataset.family;
    // A family with no case can still be found by its name.
    const isNamed = !state.show && words.every((word) => family.toLowerCase().includes(word));
    const buttons = [...row.querySelectorAll("button")];
    for (const cell of buttons) {
      cell.classList.toggle("unmatched", !isNamed && !found.has(`${family}\n${cell.dataset.group}`));
      cell.setAttribute("aria-current", cell === chosen);
    }
    row.hidden = buttons.every((cell) => cell.classList.contains("unmatched"));
  }
  const visible = cells.filter((cell) => !cell.closest("tr").hidden);
  makeTabStop(visible.includes(chosen) ? chosen : visible[0]);
}

// The whole map is one stop of the Tab key; the arrow keys move within it.
function makeTabStop(stop) {
  for (const cell of cells) cell.tabIndex = cell === stop ? 0 : -1;
}

function moveInMap(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  const rows = mapRows.filter((row) => !row.hidden);
  const row = rows[rows.indexOf(event.target.closest("tr")) + step[0]];
  const next = row?.cells[event.target.closest("td").cellIndex + step[1]]?.querySelector("button");
  if (next) {
    makeTabStop(next);
    next.focus();
  }
}

// The list of cases

function openPanel(changes) {
  choose(changes);
  byId("panel").focus();
}

function drawPanel(entries) {
  const cause = causes.find((cause) => cause.dataset.cause === state.cause);
  const isChosen = (result) => (!cause || result.cause === cause) && (!state.place || result.where === state.place);
  listed = entries.filter((entry) => (!state.group || entry.group === state.group) && entry.results.some(isChosen));
  const scope = [state.family, state.group, cause?.querySelector(".title").textContent, state.place].filter(Boolean);
  byId("panel-title").textContent = `${scope.join(", ") || "All families"}: ${counted(listed.length, "case")}`;
  const notes = chosenCell()?.parentElement.querySelectorAll("p") ?? [];
  byId("notes").replaceChildren(...[...notes].map((note) => element("p", "", note.textContent)));
  byId("cases").replaceChildren();
  byId("panel").scrollTop = 0;
  drawMore();
  byId("cases").firstChild?.toggleAttribute("open", true);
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
  const name = element("code", "", state.family ? entry.id : `${entry.family} ${entry.id}`);
  const summary = element("summary", "", name, element("span", "verdicts", ...verdicts));
  return element("details", "", summary, element("p", "", entry.description), ...entry.results.map(drawResult));
}

function drawResult(result) {
  const where = result.where ? [" at ", element("code", "", result.where)] : [];
  return element("div", "outcome",
    element("p", "", element("b", "", `${result.mode}: ${result.verdict}`), ...where),
    result.said && element("p", "", element("code", "", result.said)),
    result.gap && element("p", "quiet", "Cause: ", result.cause.querySelector(".title").textContent),
    result.kept && element("p", "", "Its files are in ", element("code", "", result.kept)),
    commandLine(result.command));
}

// The controls

for (const cause of causes) {
  cause.firstElementChild.addEventListener("click", (event) => {
    event.preventDefault();
    choose({ cause: cause.open ? "" : cause.dataset.cause, place: "", group: "" });
    cause.firstElementChild.scrollIntoView({ block: "nearest" });
  });
}
for (const button of document.querySelectorAll("#ranking button")) {
  button.addEventListener("click", () => chooseFamily(button.dataset.family === state.family ? "" : button.dataset.family));
}
for (const button of document.querySelectorAll("[data-section]")) {
  button.addEventListener("click", () => byId(button.dataset.section).focus());
}
for (const cell of cells) {
  cell.title = cell.getAttribute("aria-label");
  cell.addEventListener("click", () => {
    choose({ family: cell.closest("tr").dataset.family, group: cell.dataset.group, cause: "", place: "" });
    byId("panel").scrollIntoView({ block: "nearest" });
  });
}
byId("map").addEventListener("keydown", moveInMap);
byId("family").addEventListener("change", (event) => chooseFamily(event.target.value));
byId("filter").addEventListener("input", (event) => choose({ filter: event.target.value }, true));
byId("show").addEventListener("change", (event) => choose({ show: event.target.value }));
byId("more").addEventListener("click", () => drawMore()[0].firstChild.focus());
byId("reset").addEventListener("click", () => choose(NOTHING_CHOSEN));
addEventListener("hashchange", readState);
readState();
if (state.group || state.place) byId("panel").scrollIntoView({ block: "nearest" });
else causes.find((cause) => cause.open)?.scrollIntoView({ block: "nearest" });
