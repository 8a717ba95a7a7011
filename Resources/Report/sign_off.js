// The sign-off block. Its entries are kept in the document itself, so that printing and saving include them.

function saveCopy() {
  const link = document.createElement("a");
  const text = `<!doctype html>\n${document.documentElement.outerHTML}`;
  link.href = URL.createObjectURL(new Blob([text], { type: "text/html" }));
  link.download = "report-signed.html";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function initializeSignOff(section) {
  let hasUnsavedEntries = false;
  section.querySelector(".actions").hidden = false;
  section.addEventListener("input", () => {
    hasUnsavedEntries = true;
    for (const input of section.querySelectorAll("input")) input.toggleAttribute("checked", input.checked);
  });
  section.querySelector("[name=save]").addEventListener("click", () => {
    hasUnsavedEntries = false;
    saveCopy();
  });
  section.querySelector("[name=print]").addEventListener("click", () => window.print());
  window.addEventListener("beforeunload", (event) => hasUnsavedEntries && event.preventDefault());
}

document.querySelectorAll(".sign-off").forEach(initializeSignOff);
