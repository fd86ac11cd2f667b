// Polls the status, and the previews of the visible tiles, with one request at a time for each.

import { Tile, setText } from "./tile.js";

const STATUS_INTERVAL_MS = 1000;
const PREVIEW_INTERVAL_MS = 100;
const REQUEST_TIMEOUT_MS = 8000;
const MIN_TOOLBAR_CAMERAS = 5;
const MIN_COMPACT_CAMERAS = matchMedia("(max-width: 40rem)").matches ? 7 : 25;
const TOKEN_KEY = "vda-token";

const getElement = (id) => document.getElementById(id);
const grid = getElement("grid");
const signInForm = getElement("sign-in");
const rollbackDialog = getElement("rollback-dialog");
const tiles = new Map(); // by camera name
const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const tile = tiles.get(target.closest(".tile").getAttribute("aria-label"));
    if (tile?.canvas === target) tile.isVisible = isIntersecting;
  }
});

let token = accessStorage(() => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY)) ?? "";
let isConnected = false;
let lastResponseTime = null;
let isCompact = null; // the user's choice, or null to decide by the number of cameras
let stateVersion = 0; // a response to a request from before an action or a sign-out is discarded

class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Return the result of `callback`, or null if the browser's settings block web storage. */
function accessStorage(callback) {
  try {
    return callback();
  } catch {
    return null;
  }
}

function setToken(value, isPersistent = false) {
  token = value;
  stateVersion++;
  accessStorage(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN_KEY);
    if (value) (isPersistent ? localStorage : sessionStorage).setItem(TOKEN_KEY, value);
  });
}

async function fetchJson(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json" };
  // A header cannot hold other characters, and neither can a valid token.
  if (token) headers.Authorization = `Bearer ${token.replace(/[^!-~]/g, " ")}`;
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw new HttpError(response.status, typeof detail === "string" ? detail : `HTTP status ${response.status}`);
}

const getCameraPath = (tile) => `cameras/${encodeURIComponent(tile.name)}`;

function showConnectionError(message) {
  getElement("connection-error").hidden = !message;
  setText(getElement("connection-error"), message);
  document.body.classList.toggle("disconnected", Boolean(message));
}

function showSignIn() {
  getElement("sign-in-error").hidden = !token;
  setToken("");
  isConnected = false;
  showConnectionError("");
  showCameras([]);
  for (const id of ["sign-out", "empty"]) getElement(id).hidden = true;
  signInForm.hidden = false;
  getElement("token").focus();
}

function showCameras(statuses) {
  const names = statuses.map((status) => status.name);
  if (JSON.stringify(names) !== JSON.stringify([...tiles.keys()])) {
    visibilityObserver.disconnect();
    rollbackDialog.close();
    tiles.clear();
    for (const name of names) tiles.set(name, new Tile(name, { onExpand: toggleTile, onAction: confirmAction }));
    grid.replaceChildren(...[...tiles.values()].map((tile) => tile.element));
    grid.dataset.count = tiles.size;
    for (const tile of tiles.values()) {
      tile.setExpanded(tiles.size === 1);
      visibilityObserver.observe(tile.canvas);
    }
  }
  for (const status of statuses) tiles.get(status.name).showStatus(status);

  const counts = new Map();
  for (const { state } of statuses) counts.set(state, (counts.get(state) ?? 0) + 1);
  const parts = [...counts].map(([state, count]) => `${count}\u00a0${state}`);
  const frameRate = statuses.reduce((sum, status) => sum + status.frame_rate, 0);
  setText(getElement("summary"), statuses.length ? [...parts, `${Math.round(frameRate)}\u00a0fps`].join(" · ") : "");
  updateLayout();
}

function updateLayout() {
  const hasToolbar = tiles.size >= MIN_TOOLBAR_CAMERAS;
  getElement("toolbar").hidden = !hasToolbar;
  const query = hasToolbar ? getElement("filter").value.trim().toLowerCase() : "";
  for (const { element, name, status } of tiles.values()) {
    element.hidden = ![name, status.state, status.learning].some((text) => text.toLowerCase().includes(query));
  }
  getElement("empty").hidden = [...tiles.values()].some((tile) => !tile.element.hidden);
  const compact = hasToolbar && (isCompact ?? tiles.size >= MIN_COMPACT_CAMERAS);
  grid.classList.toggle("compact", compact);
  getElement("compact").setAttribute("aria-pressed", compact);
}

function toggleTile(selected) {
  if (tiles.size === 1) return;
  for (const tile of tiles.values()) tile.setExpanded(tile === selected && !tile.isExpanded);
  selected.element.scrollIntoView({ block: selected.isExpanded ? "start" : "nearest" });
  updateHistory();
}

function confirmAction(tile, action) {
  if (action !== "rollback") return sendAction(tile, action);
  getElement("rollback-name").textContent = tile.name;
  getElement("rollback-confirm").onclick = () => {
    rollbackDialog.close();
    sendAction(tile, action);
  };
  rollbackDialog.showModal();
}

async function sendAction(tile, action) {
  tile.showActionError("");
  try {
    const status = await fetchJson(`${getCameraPath(tile)}/${action}`, "POST");
    stateVersion++;
    tile.showStatus(status);
    tile.showHistory(status);
  } catch (error) {
    tile.showActionError(`The request failed: ${error instanceof HttpError ? error.message : "no response from vda"}.`);
  }
}

async function updateHistory() {
  const tile = [...tiles.values()].find((candidate) => candidate.isExpanded);
  const version = stateVersion;
  // `updateStatus` reports a lost connection.
  const status = tile && (await fetchJson(getCameraPath(tile)).catch(() => null));
  if (status && version === stateVersion) tile.showHistory(status);
}

async function updateStatus() {
  if (!signInForm.hidden && !token) return;
  const version = stateVersion;
  let cameras;
  try {
    ({ cameras } = await fetchJson("status?events=1"));
  } catch (error) {
    if (version !== stateVersion) return;
    if (error.status === 401) return showSignIn();
    isConnected = false;
    const problem = error instanceof HttpError ? `vda returned an error: ${error.message}` : "No connection to vda";
    const age = lastResponseTime ? ` The last update was at ${lastResponseTime.toLocaleTimeString()}.` : "";
    return showConnectionError(`${problem}.${age} Retrying…`);
  }
  if (version !== stateVersion) return;
  // A restarted server may repeat frame numbers.
  if (!isConnected) for (const tile of tiles.values()) tile.frameNumber = null;
  isConnected = true;
  lastResponseTime = new Date();
  signInForm.hidden = true;
  getElement("sign-out").hidden = !token;
  showConnectionError("");
  showCameras(cameras);
  await updateHistory();
}

async function updatePreviews() {
  const requests = [...tiles.values()].filter((tile) => tile.isVisible).map((tile) => tile.getPreviewRequest());
  if (!isConnected || !requests.length) return;
  const previews = await fetchJson("previews", "POST", requests).catch(() => []);
  await Promise.all(previews.map((preview) => tiles.get(preview.camera)?.showPreview(preview)));
}

/** Call `update` at most once per `intervalMs`, and only while the page is visible. */
async function poll(update, intervalMs) {
  for (;;) {
    const interval = new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (!document.hidden) await update().catch(console.error);
    await interval;
  }
}

signInForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(getElement("token").value.trim(), getElement("remember").checked);
  getElement("token").value = "";
  updateStatus();
});
getElement("sign-out").addEventListener("click", () => {
  setToken("");
  showSignIn();
});
getElement("rollback-cancel").addEventListener("click", () => rollbackDialog.close());
getElement("filter").addEventListener("input", updateLayout);
getElement("compact").addEventListener("click", () => {
  isCompact = !grid.classList.contains("compact");
  updateLayout();
});
document.addEventListener("keydown", (event) => {
  const tile = [...tiles.values()].find((candidate) => candidate.isExpanded);
  if (event.key !== "Escape" || rollbackDialog.open || !tile) return;
  toggleTile(tile);
  tile.element.querySelector(".expand").focus();
});

poll(updateStatus, STATUS_INTERVAL_MS);
poll(updatePreviews, PREVIEW_INTERVAL_MS);
