// Fetches the page that the address names, and keeps it up to date. The coordinator draws it all.

const SESSION = "willis.session";
const POLL_MS = 2000;
// A little longer than the coordinator waits for its store.
const PATIENCE_MS = 35000;
const DISCONNECTED = "The coordinator does not answer. This page is out of date, and goes on when it is back.";

const [main, notice, form, signOut] =
  ["main", "#notice", "#sign-in", "#sign-out"].map((own) => document.querySelector(own));
// Aborted when another page is shown.
let visit = new AbortController();

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, { method = "GET", proof = localStorage.getItem(SESSION), signal } = {}) {
  const signals = [AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean);
  const headers = { Authorization: `Bearer ${proof}` };
  const response = await fetch(path, { method, headers, signal: AbortSignal.any(signals) });
  if (response.ok) return response.text();
  // Any other answer is a proxy's, and counts as none.
  const { error } = await response.json();
  throw error && typeof error === "string" ? new Refusal(response.status, error) : new Error();
}

// Only what lies below `pages/` is markup that the coordinator has escaped, and a link can name any path.
async function page(path, signal) {
  const [root, url] = ["pages/", `pages/${path}`].map((own) => new URL(own, location).href);
  if (!url.startsWith(root)) throw new Refusal(404, "there is no such page");
  return request(url, { signal });
}

function explain(error) {
  return error instanceof Refusal ? error.message[0].toUpperCase() + error.message.slice(1) : DISCONNECTED;
}

// A notice stays until its own source takes it back, or another page is shown.
function tell(source, message) {
  if (!message && source && notice.dataset.from !== source) return;
  if (notice.textContent !== message) notice.textContent = message;
  notice.dataset.from = source;
  notice.hidden = !message;
}

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const time of template.content.querySelectorAll("time")) {
    // Sweden writes its dates as ISO 8601 does.
    time.textContent = new Date(time.dateTime).toLocaleString("sv-SE");
  }
  return template.content;
}

// Changes only what differs, so that focus, selection and scrolling stay.
function morph(shown, fresh) {
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  const sameId = (node) => node.id && old.find((own) => own.id === node.id);
  wanted.forEach((node, index) => {
    const here = shown.childNodes[index] ?? null;
    const own = sameId(node) || (here?.nodeName === node.nodeName && !here.id && !node.id && here);
    if (own !== here) shown.insertBefore(own || node, here);
    if (!own || own.dataset?.source || own.isEqualNode(node)) return;
    if (own.nodeType !== Node.ELEMENT_NODE) return void (own.nodeValue = node.nodeValue);
    for (const name of own.getAttributeNames()) if (!node.hasAttribute(name)) own.removeAttribute(name);
    for (const { name, value } of node.attributes) own.setAttribute(name, value);
    morph(own, node);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

const followed = new WeakSet();

async function follow(element, path, signal) {
  let last;
  while (!signal.aborted && element.isConnected) {
    const began = performance.now();
    try {
      const html = await page(path, signal);
      if (html !== last) morph(element, parse(html));
      last = html;
      tell(path, "");
      element.classList.remove("stale");
      document.title = `${main.querySelector("h1")?.textContent} · Willis`;
      if (element.querySelector("[data-still]")) return;
      for (const part of element.querySelectorAll("[data-source]")) {
        if (!followed.has(part)) follow(part, part.dataset.source, signal);
        followed.add(part);
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return leave(explain(error));
      tell(path, explain(error));
      element.classList.add("stale");
    }
    // A slow answer makes the next question later, and a hidden tab asks none.
    const pause = Math.min(POLL_MS + 4 * (performance.now() - began), 5 * POLL_MS);
    do await new Promise((wake) => setTimeout(wake, pause));
    while (document.hidden);
  }
}

function show() {
  visit.abort();
  visit = new AbortController();
  const isIn = localStorage.getItem(SESSION) !== null;
  [form.hidden, signOut.hidden] = [isIn, !isIn];
  main.replaceChildren();
  tell("", "");
  if (!isIn) return form.token.focus();
  main.focus({ preventScroll: true });
  follow(main, location.hash.replace(/^#\/?/, "") || "cluster", visit.signal);
}

function leave(message) {
  localStorage.removeItem(SESSION);
  show();
  tell("session", message);
}

async function signIn(proof) {
  try {
    // A header takes only ASCII, and no token holds anything else.
    const answer = await request("session", { method: "POST", proof: encodeURIComponent(proof.trim()) });
    localStorage.setItem(SESSION, JSON.parse(answer).session);
    show();
  } catch (error) {
    show();
    // A link that is opened twice is no trouble to one who is in already.
    if (!form.hidden) tell("session", explain(error));
  }
}

function route() {
  const code = location.hash.match(/^#code=(\w+)$/)?.[1];
  if (!code) return show();
  history.replaceState(null, "", "#/cluster");
  signIn(code);
}

// One request at a time for each plane, and always for the slice that its slider has reached.
async function showSlice(plane) {
  const [slider, output] = ["input", "output"].map((own) => plane.querySelector(own));
  if (plane.ariaBusy === "true") return;
  plane.ariaBusy = "true";
  const { signal } = visit;
  try {
    while (output.value !== slider.value) {
      const slice = slider.value;
      const html = await page(`${plane.dataset.slices}/${slice}`, signal);
      plane.querySelector(".slice").replaceChildren(parse(html));
      output.value = slice;
    }
    tell("slice", "");
  } catch (error) {
    if (error.status === 401) leave(explain(error));
    else if (!signal.aborted) tell("slice", explain(error));
  }
  plane.ariaBusy = "false";
}

main.addEventListener("input", ({ target }) => {
  if (target.type === "range") showSlice(target.closest(".plane"));
});

main.addEventListener("wheel", (event) => {
  const plane = event.target.closest(".slice figure")?.closest(".plane");
  if (!plane || event.ctrlKey || !event.deltaY) return;
  event.preventDefault();
  plane.querySelector("input").valueAsNumber -= Math.sign(event.deltaY);
  showSlice(plane);
}, { passive: false });

main.addEventListener("click", async ({ target }) => {
  const { action, question } = target.dataset;
  if (!action || (question && !confirm(question))) return;
  target.disabled = true;
  try {
    await request(action, { method: "POST" });
    show();
  } catch (error) {
    tell("action", explain(error));
    target.disabled = false;
  }
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(form.token.value);
  form.reset();
});
signOut.addEventListener("click", () => leave(""));
addEventListener("hashchange", route);
// Another tab has signed in or out.
addEventListener("storage", show);
route();
