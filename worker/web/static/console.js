// Every page works without this file. It adds refreshing, and brings a graph's current step into view.
"use strict";

const EVERY_MS = 3000;
const served = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));

// Replaces the parts that have changed, but never under a reader's hands.
function update(fresh) {
  const focused = document.activeElement;
  const selection = getSelection();
  for (const [id, before] of served) {
    const part = document.getElementById(id);
    const next = fresh.getElementById(id);
    const inUse = (part.contains(focused) && !focused.id) || (!selection.isCollapsed && selection.containsNode(part, true));
    if (!next || next.innerHTML === before || inUse) continue;
    served.set(id, next.innerHTML);
    const scrolled = [...part.querySelectorAll(".graph, .scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
    part.replaceChildren(...next.childNodes);
    part.querySelectorAll(".graph, .scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  }
  if (!focused.isConnected) document.getElementById(focused.id)?.focus({ preventScroll: true });
}

async function refresh() {
  if (!document.hidden) {
    let stale = false;
    try {
      const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(20000) });
      if (!response.ok) throw new Error(response.statusText);
      update(new DOMParser().parseFromString(await response.text(), "text/html"));
    } catch {
      stale = true;
    }
    document.getElementById("stale").hidden = !stale;
  }
  setTimeout(refresh, EVERY_MS);
}

if ("refresh" in document.body.dataset) setTimeout(refresh, EVERY_MS);

const graph = document.getElementById("graph");
const step = graph?.querySelector(".chosen") ?? graph?.querySelector(".current") ?? graph?.querySelector(".node");
if (step) {
  const [outer, inner] = [graph.getBoundingClientRect(), step.getBoundingClientRect()];
  graph.scrollBy(inner.x - outer.x + (inner.width - outer.width) / 2, inner.y - outer.y - outer.height / 2);
}
