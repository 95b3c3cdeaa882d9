for (const changes of document.querySelectorAll(".changes")) {
  const [method, kind] = changes.querySelectorAll("select");
  const wanted = (answer) =>
    (!method.value || answer.dataset.method === method.value) &&
    (!kind.value || answer.dataset.kind === kind.value);

  const filter = () => {
    for (const answer of changes.querySelectorAll(".answer[data-kind]")) {
      answer.hidden = !wanted(answer) && !("baseline" in answer.dataset);
      answer.toggleAttribute("data-wanted", wanted(answer));
    }
    for (const holder of changes.querySelectorAll(".question, article")) {
      holder.hidden = !holder.querySelector("[data-wanted]");
    }
    const count = changes.querySelectorAll(".question:not([hidden])").length;
    changes.querySelector("output").value = `${count} shown`;
  };
  changes.addEventListener("change", filter);
  filter();
}
