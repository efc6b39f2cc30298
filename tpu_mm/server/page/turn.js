// One question and its answer on the page. All text goes in as text nodes, so none of it can be markup.

import { discard, preview } from "./files.js";

const scroller = document.getElementById("scroller");
const FOLLOW_PIXELS = 60; // a reader who has scrolled further up than this is left there

export class Turn {
  answer = "";
  #element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #startTime = performance.now();
  #firstTime = null; // of the answer's first event
  #numFirstTokens = 0; // that the first event had
  #figures = [];

  constructor(text, files) {
    this.#find(".question .text").textContent = text;
    this.#find(".files").append(...files.map(preview));
    this.#showStats("Waiting for the model…");
    document.getElementById("turns").append(this.#element);
    scroller.scrollTop = scroller.scrollHeight;
  }

  get hasBegun() {
    return this.#firstTime !== null;
  }

  addAnswer(text) {
    const shown = this.answer ? text : text.trimStart();
    this.answer += shown;
    if (shown) this.#append(".answer", shown);
  }

  addReasoning(text) {
    this.#find(".reasoning").hidden = false;
    this.#append(".reasoning .text", text);
  }

  /** Call it with each event of an answer. The speed leaves out the wait for the first. */
  countTokens(numTokens) {
    if (!this.hasBegun) {
      this.#firstTime = performance.now();
      this.#numFirstTokens = numTokens;
    }
    this.#figures = [`${seconds(this.#firstTime - this.#startTime)} to first token`];
    const elapsed = performance.now() - this.#firstTime;
    if (numTokens > this.#numFirstTokens && elapsed > 0) {
      this.#figures.push(`${((1000 * (numTokens - this.#numFirstTokens)) / elapsed).toFixed(1)} tokens/s`);
    }
    this.#figures.push(`${numTokens} ${numTokens === 1 ? "token" : "tokens"}`);
    this.#showStats();
  }

  /** For a transcript, whose events count no tokens. */
  countTime() {
    this.#firstTime ??= performance.now();
    const total = performance.now() - this.#startTime;
    this.#figures = [`${seconds(this.#firstTime - this.#startTime)} to first words`, `${seconds(total)} in all`];
    this.#showStats();
  }

  /** Says why the answer ends where it does. */
  note(text) {
    this.#showStats(text);
  }

  remove() {
    discard(this.#element);
  }

  #append(selector, text) {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    this.#find(selector).append(text);
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  #showStats(...notes) {
    this.#find(".stats").textContent = [...this.#figures, ...notes].join(" · ");
  }

  #find(selector) {
    return this.#element.querySelector(selector);
  }
}

function seconds(milliseconds) {
  return `${(milliseconds / 1000).toFixed(2)} s`;
}
