const state = JSON.parse(document.getElementById("state").textContent);
const cards = [...document.querySelectorAll("[data-decision]")];
const storageKey = `internvl-train review ${state.key}`;

const subjectOf = (card) => JSON.parse(card.dataset.decision);
const choiceOf = (card) => card.querySelector("input:checked")?.value ?? "";
const nameOf = (decision) => JSON.stringify([decision.source, decision.digest, decision.position, decision.step]);

function choose(card, choice) {
  for (const input of card.querySelectorAll("input")) input.checked = input.value === choice;
}

function show() {
  const choices = cards.map(choiceOf);
  cards.forEach((card, number) => (card.dataset.choice = choices[number]));
  const count = (choice) => choices.filter((own) => own === choice).length;
  document.getElementById("marked").textContent = `${count("keep")} to keep, ${count("drop")} to drop`;
}

function changed() {
  show();
  localStorage.setItem(storageKey, JSON.stringify(cards.map(choiceOf)));
}

function save() {
  // The file holds the earlier decisions too, so that it can replace theirs.
  const decisions = new Map(state.earlier.map((decision) => [nameOf(decision), decision]));
  for (const card of cards.filter(choiceOf)) {
    const decision = { ...subjectOf(card), decision: choiceOf(card) };
    decisions.set(nameOf(decision), decision);
  }
  const text = JSON.stringify({ format: state.format, decisions: [...decisions.values()] }, null, 1);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = state.file;
  link.click();
}

document.getElementById("save").addEventListener("click", save);
document.addEventListener("change", changed);
for (const button of document.querySelectorAll("[data-rest]")) {
  button.addEventListener("click", () => {
    for (const card of button.closest("section").querySelectorAll("[data-decision]")) {
      if (!choiceOf(card)) choose(card, button.dataset.rest);
    }
    changed();
  });
}
JSON.parse(localStorage.getItem(storageKey) ?? "[]").forEach((choice, number) => choose(cards[number], choice));
show();
