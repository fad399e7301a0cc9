// Makes an element's content match new HTML, touching only what differs, so that focus, selection, scrolling and
// opened <details> survive an update.

export function morph(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const identity = focused && identityOf(focused);
  const place = focused && withIdentity(element, identity).indexOf(focused);
  morphChildren(element, template.content);
  if (!focused || (focused.isConnected && identityOf(focused) === identity)) return;
  // Elements are matched by position, so a row that came or went above has moved the link that had the focus.
  const candidates = withIdentity(element, identity);
  (candidates[place] ?? candidates[0] ?? element.closest("main")).focus({ preventScroll: true });
}

const identityOf = (node) => [node.nodeName, ...["id", "name", "href", "formaction"].map((name) => node.getAttribute(name))].join();
const withIdentity = (element, identity) =>
  [...element.querySelectorAll(identity.split(",")[0])].filter((node) => identityOf(node) === identity);

function morphChildren(parent, wanted) {
  const present = [...parent.childNodes];
  const next = [...wanted.childNodes];
  next.forEach((node, index) => (present[index] ? morphNode(present[index], node) : parent.append(node)));
  present.slice(next.length).forEach((node) => node.remove());
}

function morphNode(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
    return;
  }
  if (node.matches("[data-keep], [data-copy]") && node.cloneNode().isEqualNode(wanted.cloneNode())) return;
  // A button or link that now leads somewhere else must not inherit a click that was meant for the old one.
  const leadsElsewhere = ["formaction", "href"].some((name) => node.getAttribute(name) !== wanted.getAttribute(name));
  if (leadsElsewhere) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && name !== "tabindex" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  // A <details> that starts open stays closed once the reader has closed it.
  const isSame = node.id === wanted.id;
  for (const { name, value } of wanted.attributes) {
    if (name === "open" && isSame) continue;
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, wanted);
}
