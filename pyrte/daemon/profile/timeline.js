// The timeline of a profile's page. Times are microseconds. Users' text is only ever drawn, or set as textContent.
"use strict";

const [START, LENGTH, WAITING, SITE, THREAD, CULPRIT, BYTES] = [0, 1, 2, 3, 4, 5, 6];
const MARGIN = 130, AXIS_HEIGHT = 22, TALLEST_CANVAS = 16000, IN_LEGEND = 10;
const HUES = [212, 28, 140, 350, 275, 52, 180, 320, 95, 240];

const element = (id) => document.getElementById(id);
const { sites, tracks } = JSON.parse(element("data").textContent);

// A row for each thread, so that the calls in a row never overlap.
const rows = tracks.flatMap(({ rank, host, events }) => {
  const threads = [...new Set(events.map((event) => event[THREAD]))].sort((a, b) => a - b);
  return threads.map((thread) => ({
    name: `${rank}${threads.length > 1 ? "." + thread : ""} on ${host}`,
    events: events.filter((event) => event[THREAD] === thread),
  }));
});
const endOf = (event) => event[START] + event[LENGTH];
const whole = rows.reduce((end, row) => Math.max(end, endOf(row.events.at(-1))), 1);
const rowHeight = Math.min(Math.max(Math.min(Math.floor(640 / rows.length), 28), 3), TALLEST_CANVAS / rows.length);
let left = 0, span = whole;

// The costliest sites get a colour each, and the others are grey.
const costs = sites.map(() => 0);
for (const row of rows) for (const event of row.events) costs[event[SITE]] += event[LENGTH];
const costliest = [...sites.keys()].sort((a, b) => costs[b] - costs[a]).slice(0, IN_LEGEND);
const colours = sites.map((_, site) => {
  const place = costliest.indexOf(site);
  const hue = place < 0 ? "0 0%" : `${HUES[place]} 70%`;
  return { busy: `hsl(${hue} 40%)`, waiting: `hsl(${hue} 78%)` };
});
const nameOf = (site) => sites[site].filter(Boolean).join(" at ");
for (const site of costliest.filter((site) => costs[site])) {
  const key = element("legend").appendChild(document.createElement("span"));
  key.textContent = nameOf(site);
  key.style.borderColor = colours[site].busy;
}

function duration(time, digits = 3) {
  const [size, unit] = time >= 1e6 ? [1e6, "s"] : time >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((time / size).toPrecision(digits))} ${unit}`;
}

function firstEndingAfter(events, time) {
  let low = 0, high = events.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (endOf(events[middle]) < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

const width = () => element("rows").clientWidth - MARGIN;
const xOf = (time) => MARGIN + ((time - left) / span) * width();
const timeAt = (x) => left + ((x - MARGIN) / width()) * span;

function blank(canvas, height) {
  const ratio = height * devicePixelRatio > TALLEST_CANVAS ? 1 : devicePixelRatio;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, height * ratio];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function drawAxis() {
  const pen = blank(element("axis"), AXIS_HEIGHT), rough = (span / width()) * 110;
  const power = 10 ** Math.floor(Math.log10(rough)), step = power * [1, 2, 5, 10].find((n) => n * power >= rough);
  pen.fillText("rank", 0, AXIS_HEIGHT / 2);
  for (let tick = Math.ceil(left / step); tick * step <= left + span; tick++) {
    pen.fillRect(xOf(tick * step), 4, 1, AXIS_HEIGHT);
    pen.fillText(duration(tick * step, 12), xOf(tick * step) + 4, AXIS_HEIGHT / 2);
  }
}

function drawRows() {
  const pen = blank(element("rows"), rows.length * rowHeight), scale = width() / span, right = MARGIN + width();
  const height = rowHeight > 4 ? rowHeight - 2 : rowHeight, named = Math.ceil(14 / rowHeight);
  rows.forEach(({ name, events }, index) => {
    const y = index * rowHeight;
    pen.fillStyle = "#1c2733";
    if (index % named === 0) pen.fillText(name, 0, y + Math.max(height / 2, 6), MARGIN - 8);
    let drawn = -1;
    for (let i = firstEndingAfter(events, left); i < events.length && events[i][START] <= left + span; i++) {
      const event = events[i], x = MARGIN + (event[START] - left) * scale;
      const from = Math.max(x, MARGIN), to = Math.min(Math.max(x + event[LENGTH] * scale, from + 1), right);
      if (to < drawn + 1) continue; // it would share a pixel with the call before it
      const busyFrom = Math.min(Math.max(x + event[WAITING] * scale, from), to);
      pen.fillStyle = colours[event[SITE]].waiting;
      pen.fillRect(from, y, to - from, height);
      pen.fillStyle = colours[event[SITE]].busy;
      pen.fillRect(Math.min(busyFrom, to - 1), y, Math.max(to - busyFrom, 1), height);
      if (height > 13 && busyFrom - from > pen.measureText(sites[event[SITE]][0]).width + 8) {
        pen.fillStyle = "#1c2733";
        pen.fillText(sites[event[SITE]][0], from + 4, y + height / 2);
      }
      drawn = to;
    }
  });
}

function show(newLeft, newSpan) {
  span = Math.min(Math.max(newSpan, 1), whole);
  left = Math.min(Math.max(newLeft, 0), whole - span);
  drawAxis();
  drawRows();
}

function zoom(factor, around = left + span / 2) {
  const newSpan = Math.min(Math.max(span * factor, 1), whole);
  show(around - ((around - left) / span) * newSpan, newSpan);
}

function describe(x, y) {
  const row = rows[Math.floor(y / rowHeight)];
  const event = row?.events[firstEndingAfter(row.events, timeAt(x - 2))];
  if (x < MARGIN || !event || event[START] > timeAt(x + 2)) return row ? `rank ${row.name}` : "";
  return [
    `rank ${row.name}: ${nameOf(event[SITE])}`,
    `${duration(event[LENGTH])}, from ${duration(event[START], 6)}`,
    event[WAITING] && `waited ${duration(event[WAITING])}${event[CULPRIT] === null ? "" : " for rank " + event[CULPRIT]}`,
    event[BYTES] && `${event[BYTES].toLocaleString("en")} bytes`,
  ].filter(Boolean).join("\n");
}

const canvas = element("rows"), tip = element("tip");
canvas.onpointermove = (move) => {
  if (move.buttons) show(left - (move.movementX / width()) * span, span);
  tip.textContent = describe(move.offsetX, move.offsetY);
  tip.style.display = tip.textContent ? "block" : "none";
  tip.style.left = `${Math.min(move.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${move.clientY + 16}px`;
};
canvas.onpointerleave = () => (tip.style.display = "none");
canvas.ondblclick = (click) => zoom(1 / 4, timeAt(click.offsetX));
canvas.onwheel = (wheel) => {
  if (!wheel.ctrlKey && !wheel.shiftKey) return; // the plain wheel scrolls through many ranks
  wheel.preventDefault();
  zoom(1.004 ** (wheel.deltaY || wheel.deltaX), timeAt(wheel.offsetX));
};
element("in").onclick = () => zoom(1 / 2);
element("out").onclick = () => zoom(2);
element("all").onclick = () => show(0, whole);
onresize = () => show(left, span);
show(0, whole);
