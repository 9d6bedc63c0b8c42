// Lets a person mark each card of the review page "keep" or "drop", and saves the marks as a decisions file.

// This holds the result's `key`, the decisions `file`'s name and `format`, and the `earlier` decisions.
const state = JSON.parse(document.getElementById("state").textContent);
const cards = [...document.querySelectorAll("[data-decision]")];
// Marks are remembered by the position of their card, so they belong to one result only.
const storageKey = `internvl-train review ${state.key}`;

/** Return "keep", "drop", or "" for a card that is not marked. */
function choiceOf(card) {
  return card.querySelector("input:checked")?.value ?? "";
}

function setChoice(card, choice) {
  for (const input of card.querySelectorAll("input")) {
    input.checked = input.value === choice;
  }
}

/** Return what a decision is about. A later decision with the same subject replaces it. */
function subjectOf(decision) {
  return JSON.stringify([decision.source, decision.digest, decision.position, decision.step]);
}

function countCards(choice) {
  return cards.filter((card) => choiceOf(card) === choice).length;
}

/** Colour each card by its mark, and count the marks in the header. */
function showMarks() {
  for (const card of cards) {
    card.dataset.choice = choiceOf(card);
  }
  document.getElementById("marked").textContent = `${countCards("keep")} to keep, ${countCards("drop")} to drop`;
}

function onMarksChanged() {
  showMarks();
  localStorage.setItem(storageKey, JSON.stringify(cards.map(choiceOf)));
}

/** Bring back the marks from before the page was reloaded. */
function restoreMarks() {
  const choices = JSON.parse(localStorage.getItem(storageKey) ?? "[]");
  choices.forEach((choice, cardIndex) => setChoice(cards[cardIndex], choice));
}

/** Give the button's choice to every card of its step that has no mark yet. */
function markTheRest(button) {
  for (const card of button.closest("section").querySelectorAll("[data-decision]")) {
    if (!choiceOf(card)) {
      setChoice(card, button.dataset.rest);
    }
  }
  onMarksChanged();
}

function saveDecisions() {
  // The file holds the earlier decisions too, so that it can replace the file that they came from.
  const decisions = new Map(state.earlier.map((decision) => [subjectOf(decision), decision]));
  for (const card of cards.filter(choiceOf)) {
    const decision = { ...JSON.parse(card.dataset.decision), decision: choiceOf(card) };
    decisions.set(subjectOf(decision), decision);
  }
  const text = JSON.stringify({ format: state.format, decisions: [...decisions.values()] }, null, 1);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = state.file;
  link.click();
}

/** Show the picture at its own size, until the next click or Escape. */
function enlarge(button) {
  const dialog = document.getElementById("enlarged");
  dialog.replaceChildren(button.querySelector("img").cloneNode());
  dialog.showModal();
}

for (const button of document.querySelectorAll(".picture")) {
  button.addEventListener("click", () => enlarge(button));
}
document.getElementById("enlarged").addEventListener("click", (event) => event.currentTarget.close());
document.getElementById("save").addEventListener("click", saveDecisions);
document.addEventListener("change", onMarksChanged);
for (const button of document.querySelectorAll("[data-rest]")) {
  button.addEventListener("click", () => markTheRest(button));
}
restoreMarks();
showMarks();
