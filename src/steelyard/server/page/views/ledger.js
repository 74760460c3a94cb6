// The chosen model's speed, memory and cache. A live figure is shown only while the server is answering.

import { onChange } from "../changes.js";
import { byId, element, setChildren, setText } from "../dom.js";
import { bytes, count, rate } from "../format.js";
import { server } from "../server.js";
import { BASES, LINES } from "./ledger_words.js";

const MEMORY = ["weights", "expert_cache", "kv_cache", "state", "workspace", "draft", "vision", "runtime"];
const COLOURED = [...MEMORY, "rate", "held", "cached"];

const rows = new Map(Object.keys(LINES).map((line) => [line, newRow(line)]));

function newRow(line) {
  const swatch = element("i", { className: COLOURED.includes(line) ? line : "" });
  const summary = element("summary", {}, swatch, element("span", {}, LINES[line][0]), element("b", {}));
  return element("details", { id: `line-${line}` }, summary, element("p", {}));
}

/** `values` has the text of each line's figure. */
function showRows(section, values, bases = {}) {
  const shown = Object.entries(values).map(([line, value]) => {
    const row = rows.get(line);
    setText(row.querySelector("b"), value);
    setText(row.querySelector("p"), `${LINES[line][1]} ${BASES[bases[line]] ?? ""}`);
    return row;
  });
  setChildren(byId(`${section}-rows`), shown);
}

function showBar(section, parts, whole) {
  const segments = Object.entries(parts).map(([line, part]) => {
    const segment = element("i", { className: line });
    segment.style.width = `${whole ? (100 * (part ?? 0)) / whole : 0}%`;
    return segment;
  });
  byId(`${section}-bar`).replaceChildren(...segments);
}

function showSpeed(plan, live) {
  showBar("speed", { rate: live?.decode_tok_s }, live?.ceiling_tok_s);
  showRows("speed", {
    rate: rate(live?.decode_tok_s),
    ceiling: rate(live?.ceiling_tok_s),
    running: `${count(live?.running)} of ${plan.batch}`,
    waiting: count(live?.waiting),
  });
}

function showMemory(plan, live) {
  const [rank] = plan.ranks;
  const used = MEMORY.filter((line) => rank[line] !== 0);
  const lines = (format) => Object.fromEntries(used.map((line) => [line, format(rank[line])]));
  const totals = { total: bytes(rank.total), measured: bytes(live?.measured_bytes), budget: bytes(plan.budget) };
  showBar("memory", lines(Number), rank.total);
  showRows("memory", { ...lines(bytes), ...totals }, plan.basis);
}

function showCache(plan, live) {
  const tokensThatAre = (state) => (live?.pages ? live.pages[state] * live.page_tokens : null);
  const held = tokensThatAre("held");
  const cached = tokensThatAre("cached");
  showBar("cache", { held, cached }, plan.cache_tokens);
  showRows("cache", { held: count(held), cached: count(cached), free: count(tokensThatAre("free")) });
}

function describe({ model, plan, live }) {
  if (server.failure) return `There are no live figures. This was the plan of ${model}.`;
  if (!live) return `${model} loads when you send a message. This is its plan.`;
  const ranks = plan.ranks.length > 1 ? ` Memory is that of the first of ${plan.ranks.length} ranks.` : "";
  const hidden = live.pages ? "" : " Some figures are shown only to the admin key.";
  return `${model} on ${plan.device}.${ranks}${hidden}`;
}

function show() {
  const { figures } = server;
  byId("figures").hidden = !figures;
  setText(byId("ledger-state"), figures ? describe(figures) : "No figures yet.");
  if (!figures) return;
  const live = server.failure ? null : figures.live;
  showSpeed(figures.plan, live);
  showMemory(figures.plan, live);
  showCache(figures.plan, live);
}

onChange(["server"], show);
