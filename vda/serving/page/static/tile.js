// One camera's tile. Text from the server is only ever assigned to `textContent`.

const MAX_PIXEL_RATIO = 2;
const MIN_LABELLED_WIDTH = 280; // CSS pixels; a narrower preview has boxes without labels
const MAX_EVENT_COUNT = 200;
const DRIFT_THRESHOLD = 1;
const LEARNING_LABELS = { off: "learning off", paused: "paused", idle: "learning idle", active: "learning" };
const PLACEHOLDERS = {
  connecting: "Connecting…",
  waiting: "Queued",
  stalled: "No recent frames",
  finished: "Finished",
  failed: "Failed",
};

const compactFormat = new Intl.NumberFormat("en", { notation: "compact" });
const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** Set the text of `element` only if it differs, which preserves a selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function formatLatency(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;
}

function formatEventPosition(event) {
  return `${event.time ? `${timeFormat.format(1000 * event.time)} · ` : ""}frame ${event.frame}`;
}

function createListItem(text, note, isServing = false) {
  const item = document.createElement("li");
  item.classList.toggle("serving", isServing);
  item.appendChild(document.createElement("bdi")).textContent = isServing ? `${text} (serving)` : text;
  Object.assign(item.appendChild(document.createElement("span")), { className: "note", textContent: note });
  return item;
}

function createModelItem(model, servingModel) {
  const agreement = model.agreement == null ? "" : ` · agreement ${model.agreement.toFixed(1)}%`;
  return createListItem(model.name, `${model.kind} at frame ${model.frame}${agreement}`, model.name === servingModel);
}

export class Tile {
  isVisible = false;
  /** The number of the frame that is shown, or null to request the latest one again. */
  frameNumber = null;
  status = null;
  #historyKey = "";
  #previewWidth = 0;

  /** `handlers` has `onExpand(tile)` and `onAction(tile, action)`. */
  constructor(name, handlers) {
    this.name = name;
    this.element = document.getElementById("tile").content.firstElementChild.cloneNode(true);
    this.element.setAttribute("aria-label", name);
    this.canvas = this.#find("canvas");
    this.#find(".name").textContent = this.#find(".expand").title = name;
    for (const selector of [".preview", ".expand", ".history"]) {
      this.#find(selector).addEventListener("click", () => handlers.onExpand(this));
    }
    const addAction = (button, getAction) => button.addEventListener("click", () => {
      if (button.getAttribute("aria-disabled") !== "true") handlers.onAction(this, getAction());
    });
    addAction(this.#find(".pause"), () => (this.status.learning === "paused" ? "continue" : "pause"));
    addAction(this.#find(".rollback"), () => "rollback");
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }

  get isExpanded() {
    return this.element.classList.contains("expanded");
  }

  setExpanded(isExpanded) {
    this.element.classList.toggle("expanded", isExpanded);
    for (const selector of [".expand", ".history"]) this.#find(selector).setAttribute("aria-expanded", isExpanded);
    setText(this.#find(".history"), isExpanded ? "Close" : "History");
  }

  showActionError(message) {
    Object.assign(this.#find(".action-error"), { textContent: message, hidden: !message });
  }

  /** Show `status`, an entry of /status. */
  showStatus(status) {
    this.status = status;
    const lastEvent = status.events.at(-1);
    const texts = {
      ".state": status.state,
      ".placeholder": PLACEHOLDERS[status.state] ?? "",
      ".camera-error": status.error,
      ".frame-rate": status.frame_rate?.toFixed(1) ?? "–",
      ".latency": formatLatency(status.latency_p95),
      ".dropped": compactFormat.format(status.dropped),
      ".drift": status.drift?.toFixed(2) ?? "–",
      ".serving-model": status.serving_model ?? "original",
      ".learning": LEARNING_LABELS[status.learning],
      ".last-event": lastEvent ? `Frame ${lastEvent.frame}: ${lastEvent.what}` : "No events yet",
      ".pause": status.learning === "paused" ? "Continue learning" : "Pause learning",
      ".input": status.input,
      ".totals": `${status.frames.toLocaleString("en")} frames · median latency ${formatLatency(status.latency_p50)}`,
    };
    for (const [selector, text] of Object.entries(texts)) setText(this.#find(selector), text);
    this.element.dataset.state = status.state;
    this.#find(".learning").dataset.learning = status.learning;
    this.#find(".camera-error").hidden = !status.error;
    this.#find(".drift").classList.toggle("high", status.drift >= DRIFT_THRESHOLD);
    // Unlike `disabled`, aria-disabled leaves the keyboard focus on the button.
    const hasEnded = status.state === "finished" || status.state === "failed";
    this.#find(".pause").setAttribute("aria-disabled", hasEnded || status.learning === "off");
    this.#find(".rollback").setAttribute("aria-disabled", hasEnded || status.serving_model === null);
  }

  /** Show the models and events of `status`, the response of /cameras/NAME. */
  showHistory({ models, events, serving_model: servingModel }) {
    const key = JSON.stringify([models, events, servingModel]);
    if (key === this.#historyKey) return;
    this.#historyKey = key;
    this.#find(".models").replaceChildren(
      ...models.map((model) => createModelItem(model, servingModel)).reverse(),
      createListItem("original", "", servingModel === null),
    );
    const items = events.slice(-MAX_EVENT_COUNT).map((event) => createListItem(event.what, formatEventPosition(event)));
    this.#find(".events").replaceChildren(...(items.length ? items.reverse() : [createListItem("", "No events yet")]));
  }

  /** Return this tile's entry in a request to /previews. */
  getPreviewRequest() {
    const width = Math.round(this.canvas.clientWidth * Math.min(devicePixelRatio, MAX_PIXEL_RATIO));
    if (width !== this.#previewWidth) this.frameNumber = null;
    this.#previewWidth = width;
    return { camera: this.name, width, frame: this.frameNumber };
  }

  /** Draw `preview`, an entry of the response of /previews. */
  async showPreview(preview) {
    const text = atob(preview.image);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const bitmap = await createImageBitmap(new Blob([bytes], { type: "image/jpeg" }));

    const { canvas } = this;
    this.element.style.setProperty("--aspect-ratio", `${preview.width} / ${preview.height}`);
    const pixelRatio = Math.min(devicePixelRatio, MAX_PIXEL_RATIO);
    const scale = pixelRatio * Math.min(canvas.clientWidth / preview.width, canvas.clientHeight / preview.height);
    canvas.width = Math.max(1, Math.round(preview.width * scale));
    canvas.height = Math.max(1, Math.round(preview.height * scale));
    const context = canvas.getContext("2d");
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    bitmap.close();
    drawDetections(context, preview, scale, pixelRatio);
    canvas.setAttribute("aria-label", `Frame ${preview.frame}, detections: ${preview.detections.length}`);
    this.frameNumber = preview.frame;
  }
}

/** Draw each box at `scale`, and its label where that covers no label of a higher score. */
function drawDetections(context, { detections, colours }, scale, pixelRatio) {
  const { width } = context.canvas;
  const hasLabels = context.canvas.clientWidth >= MIN_LABELLED_WIDTH;
  const boxes = detections.map((detection) => detection.box.map((value) => value * scale));
  const getColour = (detection) => `rgb(${colours[detection.class].join(" ")})`;
  context.lineWidth = (hasLabels ? 1.5 : 1) * pixelRatio;
  boxes.forEach(([x1, y1, x2, y2], index) => {
    context.strokeStyle = getColour(detections[index]);
    context.strokeRect(x1, y1, x2 - x1, y2 - y1);
  });
  if (!hasLabels) return;

  const isLarge = width / pixelRatio >= 2 * MIN_LABELLED_WIDTH;
  const fontSize = (isLarge ? 12 : 10) * pixelRatio;
  const height = 1.3 * fontSize;
  const padding = 0.25 * fontSize;
  context.font = `500 ${fontSize}px system-ui, sans-serif`;
  context.textBaseline = "middle";
  const labels = [];
  detections.forEach((detection, index) => {
    const id = detection.id === null ? "" : ` #${detection.id}`;
    const text = isLarge ? `${detection.class}${id} ${detection.score.toFixed(2)}` : detection.class;
    const labelWidth = context.measureText(text).width + 2 * padding;
    const x = Math.max(0, Math.min(boxes[index][0] - context.lineWidth / 2, width - labelWidth));
    const y = Math.max(0, boxes[index][1] - height);
    if (labels.some((other) => x < other.right && other.x < x + labelWidth && Math.abs(y - other.y) < height)) return;
    labels.push({ x, y, right: x + labelWidth });
    context.fillStyle = getColour(detection);
    context.fillRect(x, y, labelWidth, height);
    context.fillStyle = "#000";
    context.fillText(text, x + padding, y + 0.55 * height);
  });
}
