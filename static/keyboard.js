// `/` goes to the search box, and a table that scrolls sideways can be reached with Tab.

document.addEventListener("keydown", (event) => {
  const search = document.querySelector('input[type="search"]');
  const isTyping = event.target.closest("input, textarea, select");
  if (event.key !== "/" || !search || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});

function offerScrolling() {
  for (const box of document.querySelectorAll(".scrollable:not([tabindex])")) {
    if (box.scrollWidth > box.clientWidth) box.tabIndex = 0;
  }
}

new ResizeObserver(offerScrolling).observe(document.body);
