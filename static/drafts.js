// Keeps what was typed until gpulse has received it, so that it survives a sign-in that has ended.
//
// A form's values are copied to this tab's sessionStorage when it is sent, and a note's as it is typed. The server
// confirms a form with a cookie (gpulse/dashboard/submissions/recovery.py). Without that, the values are put back into the
// form, and the person sends it again. Passwords, files and fields marked `data-secret` are never copied.

const { user, formResponse } = document.body.dataset;
const NOTE = `note ${location.pathname}`;
const VERSION_FIELD = "stored_version";
let visit = newVisit();

// Storage may be full or blocked, and the form must be sent all the same.
function read(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`${user} ${name}`));
  } catch {
    return null;
  }
}

function write(name, value) {
  try {
    if (value) sessionStorage.setItem(`${user} ${name}`, JSON.stringify(value));
    else sessionStorage.removeItem(`${user} ${name}`);
  } catch (error) {
    console.warn("What was typed could not be kept:", error);
  }
}

// Returns a random id for this page visit. The server treats requests with the same fields and id as one submission.
function newVisit() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

const here = () => location.pathname + location.search;
const isPost = (form) => form.getAttribute("method") === "post";
const actionOf = (form) => form.getAttribute("action") ?? "";
const isSecret = (field) => field.matches("[type=password], [type=file], [data-secret]");
const isTyped = (field) => field.matches("input:not([type=hidden]), textarea:not([data-draft]), select");
const isKept = (field) => (isTyped(field) && !isSecret(field)) || field.name === VERSION_FIELD;
// A page that is the response to a form may not accept a GET, so return to the page before it.
const returnUrl = () => (formResponse === undefined ? here() : (read("last page") ?? here()));

export function restoreNote() {
  const box = document.querySelector("[data-draft]");
  if (!box) return;
  box.autocomplete = "off"; // otherwise Back would refill the box with a note that was already added
  box.value ||= read(NOTE) ?? "";
}

function keep(form, submitter) {
  const fields = [...form.elements].filter((field) => field.name);
  write("unsent", {
    visit,
    page: returnUrl(),
    action: actionOf(form),
    values: fields.filter(isKept).map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]),
    hadSecrets: fields.some((field) => isSecret(field) && field.value),
    note: submitter?.hasAttribute("data-sends-draft") ? NOTE : null,
  });
}

function takeReceipt() {
  const unsent = read("unsent");
  const receipt = `gpulse_received_${unsent?.visit}`;
  if (!document.cookie.includes(`${receipt}=`)) return;
  document.cookie = `${receipt}=; max-age=0; path=/`;
  if (unsent.note) write(unsent.note, null);
  write("unsent", null);
}

function restore(unsent) {
  write("unsent", null);
  const form = [...document.forms].find((form) => isPost(form) && actionOf(form) === unsent.action);
  for (const [name, value] of unsent.values) {
    const field = form?.elements.namedItem(name);
    const property = field?.type === "checkbox" ? "checked" : "value";
    if (!field || field[property] === value) continue;
    field[property] = value;
    field.closest("details")?.setAttribute("open", "");
  }
  const typed = unsent.note ? document.querySelector("[data-draft]")?.parentElement : unsent.values.length && form;
  const advice = [
    "gpulse did not confirm your last change, perhaps because you were signed out.",
    typed || unsent.note ? "What you typed is kept: check it and send it again." : "Check the page, and try again.",
    unsent.hadSecrets ? "Enter any password, key or file again first." : "",
  ];
  const notice = newNotice(advice.join(" "));
  // Live content is patched by position, so nothing may be added to it.
  if (typed && !unsent.note) typed.prepend(notice);
  else document.querySelector("main").prepend(notice);
  if (typed) requestAnimationFrame(() => typed.scrollIntoView({ block: unsent.note ? "center" : "start" }));
}

function newNotice(textContent) {
  document.getElementById("unsent-notice")?.remove();
  return Object.assign(document.createElement("p"), { id: "unsent-notice", className: "notice warning", role: "alert", textContent });
}

function offerReturn(unsent) {
  const notice = newNotice("gpulse did not confirm your last change. ");
  notice.append(Object.assign(document.createElement("a"), { href: unsent.page, textContent: "Go back to it" }));
  document.querySelector("main").prepend(notice);
  notice.append(" ", Object.assign(document.createElement("button"), { textContent: "Discard it", onclick: discard }));
}

function discard() {
  write("unsent", null);
  document.getElementById("unsent-notice").remove();
}

function arrive() {
  takeReceipt();
  const unsent = read("unsent");
  if (formResponse === undefined) write("last page", here());
  if (!unsent) return;
  if (unsent.page === here() && formResponse === undefined) restore(unsent);
  else if (location.hash === "#unsent" || document.getElementById("back-to-form")) location.replace(unsent.page);
  else offerReturn(unsent);
}

if (user) {
  arrive();
  restoreNote();

  // Back may bring a page out of the browser's cache. What is sent from it then is a new submission.
  addEventListener("pageshow", ({ persisted }) => {
    if (!persisted) return;
    visit = newVisit();
    arrive();
    document.querySelectorAll("[data-draft]").forEach((box) => (box.value = read(NOTE) ?? ""));
  });

  document.addEventListener("input", ({ target }) => target.matches("[data-draft]") && write(NOTE, target.value));
  document.addEventListener("formdata", ({ target, formData }) => isPost(target) && formData.set("visit", visit));
  document.addEventListener("submit", ({ target, submitter }) => {
    if (submitter?.hasAttribute("data-signs-out")) sessionStorage.clear();
    else if (isPost(target) && !target.hasAttribute("data-signs-in")) keep(target, submitter);
  });

  // The content security policy stops a form that a proxy redirects to its identity provider. A reload may go there.
  document.addEventListener("securitypolicyviolation", ({ effectiveDirective }) => {
    if (effectiveDirective !== "form-action" || !read("unsent")) return;
    if (formResponse === undefined) location.reload();
    else location.assign(returnUrl());
  });
}
