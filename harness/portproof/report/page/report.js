"use strict";

function setFolded(group, folded) {
  group.classList.toggle("folded", folded);
  group.querySelector(".fold button").setAttribute("aria-expanded", String(!folded));
}

function search(section, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [...section.querySelectorAll("tr.row")];
  for (const row of rows) {
    row.hidden = !words.every((word) => row.dataset.words.toLowerCase().includes(word));
  }
  section.classList.toggle("searching", words.length > 0);
  const found = words.length ? `${rows.filter((row) => !row.hidden).length} of ` : "";
  section.querySelector("output").textContent = `${found}${rows.length.toLocaleString("en")} layers`;
}

function reveal(target) {
  if (!target) return;
  if (target.hidden) {
    const section = target.closest(".layers");
    section.querySelector("input").value = "";
    search(section, "");
  }
  const group = target.closest(".foldable");
  if (group) setFolded(group, false);
  document.querySelector(".selected")?.classList.remove("selected");
  target.classList.add("selected");
  target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
}

for (const section of document.querySelectorAll(".layers")) {
  const groups = [...section.querySelectorAll(".foldable")];
  const all = section.querySelector(".unfold");
  all.hidden = groups.length === 0;
  all.addEventListener("click", () => {
    const fold = all.textContent === "Fold all";
    groups.forEach((group) => setFolded(group, fold));
    all.textContent = fold ? "Unfold all" : "Fold all";
  });
  for (const group of groups) {
    group.querySelector(".fold").addEventListener("click", () => setFolded(group, !group.classList.contains("folded")));
  }
  section.querySelector("input").addEventListener("input", (event) => search(section, event.target.value));
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) {
    // Inside a notebook's frame, following the link would load the notebook's own address.
    if (window !== window.top) event.preventDefault();
    reveal(document.getElementById(link.getAttribute("href").slice(1)));
  }
  if (event.target.closest(".theme")) {
    const root = document.documentElement;
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = dark ? "light" : "dark";
  }
});

// Without a script nothing is folded, so that every row can still be read.
document.documentElement.classList.add("scripted");
if (location.hash) reveal(document.getElementById(location.hash.slice(1)));
