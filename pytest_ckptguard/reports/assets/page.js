"use strict";
// The page is drawn from one state, which the URL's fragment holds, so that a view can be sent to someone else.
// Names and messages come from checkpoints, so they enter the page as text nodes only.

const BATCH = 100; // cases that are drawn at a time
const FEW_PLACES = 8;
const NOTHING_CHOSEN = { family: "", filter: "", cause: "", place: "", group: "", case: "", show: "" };
const WHOLE_LIST = { place: "", group: "", case: "" };
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const causes = all("#causes details");
const mapRows = [...byId("map").tBodies[0].rows];
const wholeTitle = byId("to-do-title").textContent;
// The parts of the page that each family has for itself, by family. The whole run's are under "".
const views = new Map([
  ["", all("[data-slot]")],
  ...all("template[data-view]").map((template) => [template.dataset.view, [...template.content.children]]),
]);
const cases = unpack();
let state = NOTHING_CHOSEN;
let listed = [];

// Each choice has its words, and tells whether it lets a case through.
const CHOICES = {
  family: { words: () => `the family ${state.family}`, keeps: (entry) => entry.family === state.family },
  filter: { words: () => `the filter "${state.filter}"`, keeps: (entry) => hasWords(searchText(entry)) },
  cause: {
    words: () => `the open cause "${titleOf(causes.find((cause) => cause.open))}"`,
    keeps: (entry) => entry.results.some((result) => result.cause?.dataset.cause === state.cause),
  },
  place: {
    words: () => `the place ${state.place}`,
    keeps: (entry) => entry.results.some((result) => result.where === state.place),
  },
  group: { words: () => `the group ${state.group}`, keeps: (entry) => entry.group === state.group },
  case: { words: () => `the case ${state.case}`, keeps: (entry) => entry.id === state.case },
  show: { words: () => `the choice "Show ${byId("show").selectedOptions[0].text}"`, keeps: isShown },
};

function unpack() {
  const text = (position) => data.strings[position];
  const outcomes = data.outcomes.map((fields) => {
    const [verdict, error, said, note, where, kept, harm] = fields.slice(0, 7).map(text);
    const [cause, rank, known] = fields.slice(7);
    return { verdict, error, said, note, where, kept, harm, rank, known, cause: causes[cause], gap: cause !== null };
  });
  const unpacked = data.cases.map(([normal, optimized, differs, ...names]) => {
    const [family, group, id, subject, description] = names.map(text);
    const isSame = normal && optimized && normal[0] === optimized[0];
    const modes = isSame ? ["both modes"] : data.modes;
    const results = (isSame ? [normal] : [normal, optimized]).flatMap((result, mode) => (
      result ? [{ ...outcomes[result[0]], mode: modes[mode], command: text(result[1]) + text(result[2]) }] : []
    ));
    const isNew = results.some((result) => result.gap && !result.known);
    const rank = Math.min(Number.MAX_SAFE_INTEGER, ...results.filter((result) => result.gap).map((result) => result.rank));
    return { family, group, id, subject, description, results, differs, isNew, rank };
  });
  return unpacked.sort((first, second) => second.isNew - first.isNew || first.rank - second.rank);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

// Our own sentences mark code with backticks.
function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", "", part) : part));
}

function described(entry) {
  return entry.id.includes("`") ? [entry.description] : prose(entry.description); // a name keeps its own backticks
}

function titleOf(cause) {
  return cause.querySelector(".title").textContent;
}

function goTo(target) {
  target.focus({ preventScroll: true });
  target.closest("section").scrollIntoView();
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
  if (state.group || state.place || state.case || state.show) byId("panel").scrollIntoView();
  else causes.find((cause) => cause.open)?.scrollIntoView({ block: "nearest" });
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
  drawView();
  drawCauses(keptBy(["family", "filter"]));
  drawFamilies();
  drawMap(keptBy(["family", "filter", "show"]));
  drawPanel();
}

function keptBy(keys) {
  const chosen = keys.filter((key) => state[key]).map((key) => CHOICES[key].keeps);
  return cases.filter((entry) => chosen.every((keeps) => keeps(entry)));
}

// Says which of the choices leave no case, and offers to clear each.
function whatHides(keys, counts, focused) {
  const chosen = keys.filter((key) => state[key]);
  const clear = (label, cleared) => link(label, () => {
    choose(Object.fromEntries(cleared.map((key) => [key, ""])));
    focused.focus({ preventScroll: true });
  });
  const hints = chosen.flatMap((key) => {
    const hidden = keptBy(chosen.filter((other) => other !== key)).filter(counts).length;
    const words = CHOICES[key].words().replace("the", "The");
    return hidden ? [element("p", "", `${words} hides ${counted(hidden, "case")}. `, clear("Clear it", [key]))] : [];
  });
  if (hints.length || !cases.some(counts)) return hints;
  const words = chosen.map((key) => CHOICES[key].words()).join(" and ");
  return [element("p", "", `Together, ${words} hide every case. `, clear("Clear them", chosen))];
}

function hasWords(text) {
  return state.filter.toLowerCase().replaceAll("`", "").split(/\s+/).every((word) => text.includes(word));
}

function searchText(entry) {
  entry.searchText ??= [entry.family, entry.id, entry.subject, entry.description]
    .concat(entry.results.flatMap((result) => [result.verdict, result.said, result.note, result.where]))
    .concat(entry.results.filter((result) => result.gap).flatMap((result) => [result.harm, titleOf(result.cause)]))
    .join(" ").toLowerCase().replaceAll("`", "");
  return entry.searchText;
}

function isShown(entry) {
  if (state.show === "new") return entry.isNew;
  if (state.show === "differs") return entry.differs;
  return entry.results.some((result) => result.verdict === state.show);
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
    const fresh = gaps.filter((gap) => !gap.result.known);
    const open = fresh.length ? fresh : gaps;
    return { cause, gaps, fresh, open, rank: open.reduce((least, gap) => Math.min(least, gap.result.rank), 99) };
  }).sort((first, second) => (
    !first.fresh.length - !second.fresh.length || first.rank - second.rank || second.open.length - first.open.length
  ));
  const most = Math.max(...rows.map((row) => row.gaps.length));
  rows.forEach(({ cause, gaps, fresh, open, rank }, position) => {
    const gravest = open.filter((gap) => gap.result.rank === rank);
    const harm = cause.querySelector(".harm");
    if (gravest.length) harm.textContent = harm.dataset.harm = gravest[0].result.harm;
    const item = cause.parentElement;
    if (byId("causes").children[position] !== item) byId("causes").children[position].before(item);
    item.hidden = !gaps.length;
    cause.open = cause.dataset.cause === state.cause;
    cause.querySelector(".extent").textContent = extent(gaps, fresh.length);
    cause.querySelector(".bar i").style.width = `${100 * gaps.length / most}%`;
    cause.querySelector(".bar i").classList.toggle("old", !fresh.length);
    cause.querySelector(".facts").replaceChildren(...(cause.open && gaps.length ? facts(open, gravest) : []));
  });
  const scope = [state.family, state.filter && `"${state.filter}"`].filter(Boolean).join(", ");
  const gaps = counted(entries.filter((entry) => entry.gaps.length).length, "gap");
  const size = entries.length ? `${gaps}, from ${counted(byCause.size, "cause")}` : "no case";
  byId("to-do-title").textContent = scope ? `${scope}: ${size}` : wholeTitle;
  const isGap = (entry) => entry.rank < Number.MAX_SAFE_INTEGER;
  const hints = state.filter && !byCause.size ? whatHides(["family", "filter"], isGap, byId("filter")) : [];
  byId("no-cause").replaceChildren(...hints);
  byId("no-cause").hidden = !hints.length;
}

function extent(gaps, fresh) {
  const known = gaps.length - fresh;
  const count = known ? `${fresh.toLocaleString("en")} new, ${known.toLocaleString("en")} known` : counted(fresh, "case");
  const families = new Set(gaps.map((gap) => gap.entry.family));
  if (state.family || families.has(data.defaultFamily)) return count;
  return `${count} in ${families.size === 1 ? [...families][0] : counted(families.size, "family", "families")}`;
}

function facts(gaps, gravest) {
  const outcomes = grouped(gaps, ({ result }) => result.error || result.verdict);
  const { entry, result } = gravest.find((gap) => !gap.result.error) ?? grouped(gravest, (gap) => gap.result.error)[0][1][0];
  const families = grouped(gaps, (gap) => gap.entry.family);
  const rows = {
    Example: [
      element("p", "", entry.family === data.defaultFamily ? "" : `${entry.family}: `, ...described(entry)),
      element("p", "", element("code", "", result.said || result.verdict)),
      result.note && element("p", "", ...prose(result.note)),
      commandLine(result.command),
    ],
    Outcomes: [outcomes.map(([outcome, members]) => `${members.length.toLocaleString("en")} ${outcome}`).join(", ")],
    Where: [places(gaps), link(`List ${counted(gaps.length, "case")}`, () => openPanel(WHOLE_LIST))],
    Families: families.length > 1 && families.flatMap(([family, members]) => [
      link(`${family} (${members.length})`, () => chooseFamily(family)), " ",
    ]),
  };
  return Object.entries(rows).flatMap(([label, content]) => (
    content ? [element("dt", "", label), element("dd", "", ...content)] : []
  ));
}

function places(gaps) {
  const lines = grouped(gaps.filter((gap) => gap.result.where), (gap) => gap.result.where);
  const drawPlace = ([where, members]) => {
    const subjects = [...new Set(members.map((gap) => gap.entry.subject))];
    const what = subjects.length > 2 ? `${subjects[0]} and ${subjects.length - 1} more` : subjects.join(", ");
    const button = link(element("code", "", where), () => openPanel({ ...WHOLE_LIST, place: where }));
    return element("li", "", element("span", "number", `${members.length}`), element("div", "", button, " ", element("span", "quiet", what)));
  };
  const list = element("ul", "places", ...lines.slice(0, FEW_PLACES).map(drawPlace));
  if (lines.length > FEW_PLACES) {
    const more = element("li", "", element("span", ""), link(`Show all ${counted(lines.length, "place")}`, () => {
      const rest = lines.slice(FEW_PLACES).map(drawPlace);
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
  const focused = document.activeElement;
  choose({ ...WHOLE_LIST, family });
  if (!focused.checkVisibility()) byId("family").focus(); // the button that was pressed is gone
}

function drawView() {
  const slots = views.get(state.family) ?? views.get("");
  for (const slot of slots) {
    const shown = document.querySelector(`[data-slot="${slot.dataset.slot}"]`);
    if (shown !== slot) shown.replaceWith(slot);
  }
}

function drawFamilies() {
  const isOther = (family) => Boolean(state.family) && family !== state.family;
  for (const button of all("#ranking [data-family]")) {
    button.setAttribute("aria-pressed", button.dataset.family === state.family);
    button.closest("tr").hidden = isOther(button.dataset.family);
  }
  byId("all-families")?.toggleAttribute("hidden", !state.family);
  byId("unchecked")?.toggleAttribute("hidden", Boolean(state.family));
  for (const row of all("#options tbody tr")) row.hidden = isOther(row.dataset.family);
  if (byId("options")) {
    drawGrid(byId("options"));
    byId("option-section").hidden = byId("to-options").hidden = !all("#options tbody tr:not([hidden])").length;
  }
  const row = mapRows.find((row) => row.dataset.family === state.family);
  const reason = row ? row.dataset.unchecked : state.family && "this run has no such family";
  byId("family-notes").hidden = !reason;
  byId("family-notes").replaceChildren(...prose(reason && `Not checked: ${reason}`));
}

// The map and the table of options

function isChosen(cell) {
  const isInColumn = cell.dataset.case ? cell.dataset.case === state.case : cell.dataset.group === state.group;
  return isInColumn && cell.closest("tr").dataset.family === state.family;
}

function drawMap(entries) {
  const found = new Set(entries.map((entry) => `${entry.family}\n${entry.group}`));
  for (const row of mapRows) {
    const family = row.dataset.family;
    // A family with no case can still be found by its name.
    const isNamed = !state.show && hasWords(family.toLowerCase());
    const cells = all("button", row);
    for (const cell of cells) cell.classList.toggle("unmatched", !isNamed && !found.has(`${family}\n${cell.dataset.group}`));
    row.hidden = state.family ? family !== state.family : cells.every((cell) => cell.classList.contains("unmatched"));
  }
  drawGrid(byId("map"));
}

function drawGrid(grid) {
  for (const cell of all("button", grid)) cell.setAttribute("aria-current", isChosen(cell));
  const visible = all("tr:not([hidden]) button", grid);
  makeTabStop(grid, visible.find((cell) => cell === document.activeElement) ?? visible.find(isChosen) ?? visible[0]);
}

// A whole grid is one stop of the Tab key; the arrow keys move within it.
function makeTabStop(grid, stop) {
  for (const cell of all("button", grid)) cell.tabIndex = cell === stop ? 0 : -1;
}

function moveInGrid(event) {
  const grid = event.currentTarget;
  if (event.key === "Escape") {
    chooseFamily("");
    event.target.scrollIntoView({ block: "nearest" });
  }
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  const rows = all("tbody tr:not([hidden])", grid);
  const column = (cell) => cell.closest("td").cellIndex;
  const distance = (cell) => Math.abs(column(cell) - column(event.target));
  // A row may have no button in this column, so the nearest one stands in.
  const row = rows[rows.indexOf(event.target.closest("tr")) + step[0]];
  const ahead = (row ? all("button", row) : []).filter((cell) => step[0] || (column(cell) - column(event.target)) * step[1] > 0);
  const [next] = ahead.sort((first, second) => distance(first) - distance(second));
  if (next) {
    makeTabStop(grid, next);
    next.focus();
    next.scrollIntoView({ block: "nearest", inline: "nearest" }); // focus() is content with one visible pixel
  }
}

// The list of cases

function openPanel(changes) {
  choose(changes);
  goTo(byId("panel"));
}

function drawPanel() {
  const keys = Object.keys(CHOICES);
  listed = keptBy(keys);
  const cause = causes.find((cause) => cause.open);
  const scope = [state.family, state.group, state.case, cause && titleOf(cause), state.place].filter(Boolean);
  byId("panel-title").textContent = `${scope.join(", ") || "All families"}: ${counted(listed.length, "case")}`;
  byId("choices").className = listed.length ? "chips" : "warning";
  byId("choices").replaceChildren(...(listed.length ? chips() : whatHides(keys, () => true, byId("panel"))));
  const notes = all("#map button").filter(isChosen).flatMap((cell) => all("p", cell.parentElement));
  byId("notes").replaceChildren(...notes.map((note) => element("p", "", ...prose(note.textContent))));
  byId("cases").replaceChildren();
  byId("panel").scrollTop = 0;
  drawMore();
  byId("cases").firstChild?.toggleAttribute("open", true);
}

function chips() {
  return Object.keys(CHOICES).filter((key) => state[key]).map((key) => link(`Clear ${CHOICES[key].words()}`, () => {
    choose({ [key]: "" });
    goTo(byId("panel"));
  }));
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
  return element("details", "", summary, element("p", "", ...described(entry)), ...entry.results.map(drawResult));
}

function drawResult(result) {
  const where = result.where ? [" at ", element("code", "", result.where)] : [];
  return element("div", "outcome",
    element("p", "", element("b", "", `${result.mode}: ${result.verdict}`), ...where),
    result.said && element("p", "", element("code", "", result.said)),
    result.note && element("p", "", ...prose(result.note)),
    result.gap && element("p", "quiet", "Cause: ", titleOf(result.cause)),
    result.kept && element("p", "", "Its files are in ", element("code", "", result.kept)),
    commandLine(result.command));
}

// The controls

for (const cause of causes) {
  cause.firstElementChild.addEventListener("click", (event) => {
    event.preventDefault();
    choose({ ...WHOLE_LIST, cause: cause.open ? "" : cause.dataset.cause });
    cause.firstElementChild.scrollIntoView({ block: "nearest" });
  });
}
for (const button of all("#ranking [data-family]")) {
  button.addEventListener("click", () => chooseFamily(button.dataset.family === state.family ? "" : button.dataset.family));
}
byId("all-families")?.addEventListener("click", () => chooseFamily(""));
document.addEventListener("click", (event) => { // on the document, since some of these buttons come and go with the family
  const target = event.target.dataset.goto;
  if (target) goTo(byId(target));
});
for (const grid of all(".grid")) {
  grid.addEventListener("keydown", moveInGrid);
  for (const cell of all("button", grid)) {
    cell.title = cell.getAttribute("aria-label");
    cell.addEventListener("click", () => {
      const { group = "", case: id = "" } = cell.dataset;
      choose({ family: cell.closest("tr").dataset.family, group, case: id, cause: "", place: "" });
      if (id) goTo(byId("panel"));
      else byId("explorer").scrollIntoView(); // the map has one row now, so the cases show beside or below it
    });
  }
}
byId("family").addEventListener("change", (event) => chooseFamily(event.target.value));
byId("filter").addEventListener("input", (event) => choose({ filter: event.target.value }, true));
byId("show").addEventListener("change", (event) => choose({ show: event.target.value }));
byId("more").addEventListener("click", () => drawMore()[0].firstChild.focus());
byId("reset").addEventListener("click", () => choose(NOTHING_CHOSEN));
addEventListener("hashchange", readState);
readState();
