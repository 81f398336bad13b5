// The strip that shows the queue and the workers, and the model's progress while it loads.

import * as api from "./api.js";
import { $, element, setText } from "./dom.js";

const POLL_MS = 1000;
const WORDS = { ok: "Ready", loading: "Loading the model", draining: "Shutting down", offline: "Not reachable" };

/** Polls for as long as the page is open, and reports each change of status. */
export async function watchServer(onStatus) {
  for (;;) {
    const health = await api.health().catch(() => ({ status: "offline", worker_states: [] }));
    if (health.status !== $("strip").dataset.status) onStatus(health.status);
    show(health);
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 5 * POLL_MS : POLL_MS));
  }
}

function show(health) {
  $("strip").dataset.status = health.status;
  setText($("server-status"), WORDS[health.status] ?? WORDS.draining);
  setText($("queued"), health.queue_size?.toLocaleString() ?? "–");
  setText($("active"), health.active?.toLocaleString() ?? "–");
  setText($("processed"), health.total_processed?.toLocaleString() ?? "–");
  $("workers").replaceChildren(...health.worker_states.map(badge));
  showLoading(health.worker_states.find((worker) => worker.state === "starting"));
}

function badge({ id, role, device, mode, state, active, processed, restarts }) {
  const doing = state !== "ready" ? state : active ? `${active} active` : "idle";
  const facts = [device, mode?.replace("cuda_graph", "CUDA graphs"), role !== "direct" && role, doing];
  const title = `Worker ${id}: ${processed} done, ${restarts} restarts`;
  return element("li", { title, className: active ? "busy" : state }, facts.filter(Boolean).join(" · "));
}

function showLoading(worker) {
  $("loading").hidden = !worker;
  if (!worker) return;
  const fraction = worker.loading_fraction;
  const percent = fraction === null ? "" : `: ${Math.round(100 * fraction)}%`;
  setText($("loading-stage"), (worker.loading ?? "Starting a worker") + percent);
  if (fraction === null) $("loading-bar").removeAttribute("value");
  else $("loading-bar").value = fraction;
}
