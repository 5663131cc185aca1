"use strict";
// Text from runs enters the page only as text nodes, through `el`. analysis/episodes.py writes the rows and chunks.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const rows = JSON.parse($("#rows").textContent).map((row, id) => Object.assign(row, { id }));
const CHUNK = Number($("#rows").dataset.chunk);
const PAGE = 100;
const FILTERS = { run: "runs", select: "selectors", kind: "task types", end: "endings", verdict: "later attempts", seed: "seeds", step: "steps" };
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const state = { forks: false, found: [], listed: PAGE, search: 0, open: null };

function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

async function unpack(chunk) {
  const held = () => document.getElementById(`chunk-${chunk}`);
  while (document.readyState === "loading" && !held()?.nextSibling) await pause(20); // a large file is still being read
  const text = atob(held().textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

const load = async (row) => ({ ...row, ...(await unpack(Math.floor(row.id / CHUNK)))[row.id % CHUNK] });

// Views and downloads

function route() {
  const links = $$("nav a");
  const link = links.find((one) => one.hash === location.hash) ?? links[0];
  const name = link.hash.slice(1);
  const view = name === "forks" ? "episodes" : name;
  for (const one of links) one.ariaCurrent = one === link ? "page" : null;
  for (const main of $$("main")) main.hidden = main.dataset.view !== view;
  scrollTo(0, 0);
  if (view === "episodes" && (!state.search || state.forks !== (name === "forks"))) {
    state.forks = name === "forks";
    find();
  }
}

function save(button) {
  const image = button.closest("figure").querySelector("img");
  const link = Object.assign(el("a"), { download: button.dataset.save, href: image.src });
  if (link.download.endsWith(".png")) {
    const canvas = Object.assign(el("canvas"), { width: 2 * image.naturalWidth, height: 2 * image.naturalHeight });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    link.href = canvas.toDataURL();
  }
  link.click();
}

// The list

const query = () => $("#search").value.trim().toLowerCase();

function mentions(row, episode, words) {
  const has = (text) => text?.toLowerCase().includes(words);
  const said = (turn) => has(turn.action) || has(turn.observation) || has(turn.thought);
  const within = (one) => has(one.review) || has(one.error) || one.turns.some(said);
  return [row.task, episode.goal, episode.opening].some(has) || [episode, ...episode.later].some(within);
}

async function find() {
  const search = ++state.search;
  const [words, looped] = [query(), $("#looped").checked];
  const chosen = $$("#filters [data-key]").filter((select) => select.selectedIndex);
  const tests = chosen.map((select) => [select.dataset.key, select.value]);
  const passed = rows.filter(
    (row) =>
      (!state.forks || row.role === "retry") &&
      (!looped || row.retries) &&
      tests.every(([key, value]) => String(row[key]) === value),
  );
  Object.assign(state, { found: words ? [] : passed, listed: PAGE });
  if (words) {
    list(true);
    let drawn = performance.now();
    for (const [chunk, own] of Map.groupBy(passed, (row) => Math.floor(row.id / CHUNK))) {
      const episodes = await unpack(chunk);
      if (search !== state.search) return;
      state.found.push(...own.filter((row) => mentions(row, episodes[row.id % CHUNK], words)));
      if (performance.now() - drawn > 300) {
        list(true);
        await pause(0); // lets the page paint, and take keys
        if (search !== state.search) return;
        drawn = performance.now();
      }
    }
  }
  list(false);
  show(state.found.includes(state.open) ? state.open : state.found[0]);
}

function list(searching) {
  const byRetries = $("#order").value === "retries";
  const found = state.found.sort((a, b) => (byRetries ? b.retries - a.retries : 0) || a.id - b.id);
  const noun = state.forks ? ["retry", "retries"] : ["episode", "episodes"];
  $("#count").textContent = `${found.length.toLocaleString("en")} ${searching ? "so far…" : noun[+(found.length !== 1)]}`;
  $("#more").hidden = found.length <= state.listed;
  $("#list").replaceChildren(...found.slice(0, state.listed).map(entry));
}

function entry(row) {
  const button = el(
    "button",
    el("span.line", el("span", row.goal || row.task), ending(row)),
    el("span.line.muted", el("span", place(row)), row.retries > 0 && el("span", `↻${row.retries}`)),
    el("span.strip", [...row.marks].map((mark) => el(`i.${mark}`))),
    row.verdict && el("span.muted", row.verdict),
  );
  button.dataset.id = row.id;
  button.ariaCurrent = row === state.open ? "true" : null;
  button.onclick = () => show(row);
  return button;
}

const ending = (row) => el(`span.tag${row.end === "success" ? ".good" : ".bad"}`, row.end);
const place = (row) =>
  (row.role ? [row.role, `step ${row.step}`, row.task, row.run] : [row.select, row.task, `seed ${row.seed}`, row.run]).join(" · ");

// An episode

async function show(row) {
  state.open = row;
  for (const button of $$("#list button")) button.ariaCurrent = Number(button.dataset.id) === row?.id ? "true" : null;
  if (!row) return $("#episode").replaceChildren(el("p.muted", "No episode matches."));
  const alike = (keys) => rows.filter((other) => keys.every((key) => other[key] === row[key]));
  const pair = row.role ? alike(["run", "step", "group", "attempt"]) : [];
  const [base, retry] = ["base", "retry"].map((role) => pair.find((one) => one.role === role));
  const [episode, second] = await Promise.all((base && retry ? [base, retry] : [row]).map(load));
  if (state.open !== row) return;
  const others = row.role ? [] : alike(["task", "seed", "goal"]).filter((other) => other !== row);
  const head = el(
    "div.head",
    el("h2", marked(episode.goal || row.task)),
    el("p.facts", el("span.muted", place(row), row.kind && ` · type ${row.kind}`), second ? [] : result(episode)),
    others.length > 0 && el("p.facts", el("span.muted", "The same task and seed:"), others.map(jump)),
    episode.later.length > 0 && el("p.facts", el("span.muted", "Later attempts:"), episode.later.map(toAttempt)),
    !second && el("div.strip", [...row.marks].map(stop)),
  );
  const played = second ? fork(episode, second) : [...turns(episode, 0), review(episode), ...episode.later.map(attempt)];
  $("#episode").replaceChildren(head, el("div.story", el("p.text.opening", marked(episode.opening)), played));
  // It opens at what the reader came for, with the two turns that led there.
  const point = $(".story mark")?.closest(".turn, .review, .opening") ?? $(".story > .pivot") ?? $(".story .looped");
  const lead = $$(".story .turn").filter((one) => one.offsetTop < point?.offsetTop).at(-2);
  $(".story").scrollTop = lead?.offsetTop ?? 0;
}

function stop(mark, number) {
  const onclick = () => ($(".story").scrollTop = $$(".story .turn")[number].offsetTop);
  return Object.assign(el("button", el(`i.${mark}`, number)), { onclick, title: `turn ${number}` });
}

function toAttempt({ end }, i) {
  const onclick = () => ($(".story").scrollTop = $$(".attempt")[i].offsetTop);
  return Object.assign(el("button", `attempt ${i + 2} (${end})`), { onclick });
}

const jump = (row) => Object.assign(el("button", `${row.select} · ${row.run} (${row.end})`), { onclick: () => show(row) });

function result(episode) {
  const facts = [["turns", episode.turns.length], ["retries", episode.retries], ["reward", episode.reward], ["advantage", episode.advantage]];
  const known = facts.filter(([, value]) => value !== null).map((fact) => fact.join(" "));
  return [ending(episode), episode.diverged && el("span.tag.bad", "diverged on replay"), el("span.muted", known.join(" · "))];
}

function fork(base, retry) {
  const pivot = retry.pivot ?? 0; // a retry that crashed has none
  const side = (name, episode) => el(`div.${episode.role}`, el("p.facts", el("b", name), result(episode)), turns(episode, pivot));
  return [
    el("div.shared", turns(base, 0, pivot)),
    el("p.pivot", retry.pivot === null ? "The retry did not finish" : `They fork at turn ${pivot}`),
    el("div.fork", side("Base", base), review(base) || el("div"), side("Retry", retry)),
  ];
}

function attempt(later, i) {
  const title = `Attempt ${i + 2} goes back to turn ${later.pivot} of attempt ${i + 1}`;
  return el("div.attempt", el("p.pivot", title), review(later), el("p.facts", result(later)), turns(later, later.pivot));
}

function review({ review: text }) {
  if (!text) return null;
  let fields;
  try {
    fields = Object.entries(JSON.parse(text.slice(text.indexOf("{"), text.lastIndexOf("}") + 1)));
  } catch {
    fields = []; // a critique, or a reflection that is not JSON
  }
  const shown = (value) => marked(typeof value === "string" ? value : JSON.stringify(value));
  const parts = fields.map(([key, value]) => value !== null && el("p", el("small", key.replaceAll("_", " ")), shown(value)));
  return el("div.review", el("h3", "Reflection"), parts.length ? parts : el("p", marked(text)));
}

function turns(episode, from, to = Infinity) {
  const shown = episode.turns.slice(from, to).map((_, i) => turn(episode, from + i));
  return [...shown, episode.error && to === Infinity && el("p.text.error", marked(episode.error))];
}

function turn(episode, number) {
  const { action, observation, thought, fault, progress, valid, unmatched } = episode.turns[number];
  const looped = episode.marks[number] === "l";
  const trained = episode.trained_from !== null && number >= episode.trained_from;
  const rose = Number(progress) > Number(episode.turns[number - 1]?.progress ?? 0);
  const folded = (title, lines) => lines.length > 0 && el("details", el("summary", title), el("p.text", lines.join("\n")));
  const tags = [
    looped && el("span.tag.loop", "loop"),
    fault && el("span.tag.bad", fault),
    rose && el("span.tag.good", `progress ${Math.round(100 * progress)}%`),
    trained && el("span.tag.learnt", "trained"),
  ];
  return el(
    `div.turn${looped ? ".looped" : ""}${trained ? ".trained" : ""}`,
    el("span.muted", number),
    el(
      "div",
      thought && el("p.text.thought", marked(thought)),
      el("p.facts", el("b.action", marked(action)), tags),
      el("p.text", marked(observation)),
      folded(`${valid.length} valid actions`, valid.map((i) => episode.actions[i])),
      folded("Replies that gave no candidate", unmatched.map(([reply, count]) => `${count} × ${reply}`)),
    ),
    candidates(episode, episode.turns[number]),
  );
}

function candidates({ actions }, { action, candidates: own, votes, scores, probabilities }) {
  if (votes.reduce((sum, count) => sum + count, 0) < 2) return null; // a single reply leaves nothing to weigh
  const order = own.map((_, i) => i).sort((a, b) => probabilities[b] - probabilities[a] || votes[b] - votes[a]);
  const lines = order.map((i) => {
    const fill = el("i");
    fill.style.width = `${100 * probabilities[i]}%`;
    return el(
      actions[own[i]] === action ? "tr.chosen" : "tr",
      el("td", actions[own[i]]),
      el("td.number", votes[i]),
      el("td.number", scores[i] ?? "–"),
      el("td.number", el("span.meter", fill), probabilities[i]),
    );
  });
  const head = el("tr", el("th", "candidate"), ["votes", "score", "probability"].map((name) => el("th.number", name)));
  return el("table.candidates", head, lines);
}

function marked(text) {
  if (!text || !query()) return text;
  const words = new RegExp(`(${query().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(words).map((part, i) => (i % 2 ? el("mark", part) : part));
}

// Start

for (const [key, name] of Object.entries(FILTERS)) {
  // A training episode's seed is its own, and would give a choice for each.
  const values = new Set(rows.filter((row) => key in row && !(key === "seed" && row.role)).map((row) => String(row[key])));
  if (values.size < (key === "verdict" ? 1 : 2)) continue; // only episodes that were retried have a verdict
  const sorted = [...values].sort(new Intl.Collator("en", { numeric: true }).compare);
  const select = el("select", new Option(`all ${name}`), sorted.map((value) => new Option(value, value)));
  select.dataset.key = key;
  select.ariaLabel = name;
  $("#order").before(select);
}
$("#filters").oninput = find;
$("#more").onclick = () => {
  state.listed += PAGE;
  list(false);
};
for (const button of $$("[data-save]")) button.onclick = () => save(button);
for (const button of $$("button[data-by]")) button.onclick = () => (button.closest("main").dataset.by = button.dataset.by);
addEventListener("hashchange", route);
route();
