// The page's controls: connecting, the files to send, and asking or transcribing.

import { describeModel, setKey, streamEvents } from "./api.js";
import { acceptedTypes, chatPart, describeKinds, discard, modalityOf, preview } from "./files.js";
import { Turn } from "./turn.js";

const CHAT = "/v1/chat/completions";
const COMPLETION = "/v1/completions";
const TRANSCRIPTION = "/v1/audio/transcriptions";
const COMPLETION_TOKENS = 256; // a base model seldom stops by itself
const RETRY_MILLISECONDS = 1000;

const element = (id) => document.getElementById(id);

let model = null; // its entry in /v1/models
let history = []; // the chat's messages so far
let running = null; // the AbortController of the request in progress
const attachments = new Map(); // each file to send -> its preview

const serves = (route) => model.routes.includes(route);
const answersText = () => serves(CHAT) || serves(COMPLETION);
const chatModalities = () => (serves(CHAT) ? model.modalities : []);
const fileModalities = () => (serves(TRANSCRIPTION) ? [...chatModalities(), "audio"] : chatModalities());

function showError(message) {
  element("error").textContent = message && `Error: ${message}`;
}

async function connect(key = "") {
  try {
    setKey(key);
    model = await describeModel();
  } catch (error) {
    if (error.status === 401) return askForKey(key && error.message);
    element("notice").textContent = `Waiting: ${error.message}`;
    setTimeout(connect, RETRY_MILLISECONDS, key);
    return;
  }
  showError("");
  element("key-form").hidden = true;
  showControls();
  element("prompt").focus();
}

function askForKey(message) {
  showError(message);
  element("notice").textContent = "";
  element("composer").hidden = true;
  element("key-form").hidden = false;
  element("key").select();
}

/** Offers only what the model takes. */
function showControls() {
  const kinds = describeKinds(fileModalities());
  const hasTurns = element("turns").childElementCount > 0;
  element("model").textContent = model.id;
  element("notice").textContent = hasTurns ? "" : invitation(kinds);
  element("composer").hidden = !element("key-form").hidden || !(answersText() || serves(TRANSCRIPTION));
  element("prompt").hidden = !answersText();
  element("picker").accept = acceptedTypes(fileModalities());
  element("attach").hidden = !kinds;
  element("ask").hidden = Boolean(running) || !answersText();
  element("transcribe").hidden = Boolean(running) || !serves(TRANSCRIPTION);
  element("stop").hidden = !running;
  element("new-chat").hidden = !hasTurns;
  element("new-chat").disabled = Boolean(running);
}

function invitation(kinds) {
  if (serves(CHAT)) return kinds ? `Drop in ${kinds}, and ask about it.` : "Ask the model something.";
  if (serves(TRANSCRIPTION)) return `Drop in ${kinds} to transcribe it.`;
  if (serves(COMPLETION)) return "Write the start of a text, and the model continues it.";
  return `This model writes no text. It serves ${model.routes.join(", ")}.`;
}

function attach(files) {
  if (element("composer").hidden) return;
  showError("");
  for (const file of files) {
    if (!modalityOf(file, fileModalities())) {
      showError(`this model cannot read ${file.name}; it takes ${describeKinds(fileModalities()) || "only text"}`);
      continue;
    }
    const remove = document.createElement("button");
    remove.type = "button";
    remove.textContent = "×";
    remove.setAttribute("aria-label", `Remove ${file.name}`);
    remove.onclick = () => detach(file);
    const item = preview(file);
    item.lastChild.append(remove);
    attachments.set(file, item);
    element("attachments").append(item);
  }
}

function detach(file) {
  discard(attachments.get(file));
  attachments.delete(file);
}

/** Shows a turn, which `fill` writes. If it fails or is stopped before it begins, the question goes back to its box. */
async function runTurn(text, files, fill) {
  const turn = new Turn(text, files);
  files.forEach(detach);
  if (text) element("prompt").value = "";
  showError("");
  running = new AbortController();
  showControls();
  try {
    await fill(turn, running.signal);
    return true;
  } catch (error) {
    const wasStopped = running.signal.aborted;
    if (turn.hasBegun) {
      turn.note(wasStopped ? "stopped" : "failed");
    } else {
      turn.remove();
      attach(files);
      element("prompt").value ||= text;
    }
    if (error.status === 401) askForKey(error.message);
    else if (!wasStopped) showError(error.message);
    return false;
  } finally {
    running = null;
    showControls();
  }
}

async function ask() {
  const text = element("prompt").value;
  const files = [...attachments.keys()];
  if (running || !(text.trim() || files.length)) return;
  const unreadable = files.find((file) => !modalityOf(file, chatModalities()));
  if (unreadable) return showError(`this model can only transcribe ${unreadable.name}`);

  await runTurn(text, files, async (turn, signal) => {
    if (!serves(CHAT)) return streamAnswer(turn, COMPLETION, { prompt: text, max_tokens: COMPLETION_TOKENS }, signal);
    const content = await Promise.all(files.map((file) => chatPart(file, model.modalities)));
    if (text) content.push({ type: "text", text });
    const messages = [...history, { role: "user", content }];
    try {
      await streamAnswer(turn, CHAT, { messages }, signal);
    } finally {
      if (turn.hasBegun) history = [...messages, { role: "assistant", content: turn.answer }];
    }
  });
}

async function streamAnswer(turn, route, fields, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  for await (const event of streamEvents(route, { ...fields, stream: true, stream_options: usage }, signal)) {
    const [choice] = event.choices;
    if (!choice) continue;
    if (choice.delta?.reasoning) turn.addReasoning(choice.delta.reasoning);
    turn.addAnswer(choice.text ?? choice.delta.content ?? "");
    if (event.usage.completion_tokens) turn.countTokens(event.usage.completion_tokens);
    if (choice.finish_reason === "length") turn.note("cut at the limit on tokens");
  }
}

async function transcribe() {
  const files = [...attachments.keys()].filter((file) => modalityOf(file, ["audio"]));
  if (!files.length) return showError("add a recording or a clip first");
  for (const file of files) {
    if (!attachments.has(file)) continue; // it was removed while an earlier one ran
    const isWhole = await runTurn("", [file], (turn, signal) => streamTranscript(turn, file, signal));
    if (!isWhole) return;
  }
}

async function streamTranscript(turn, file, signal) {
  const form = new FormData();
  form.set("stream", "true");
  form.set("file", file);
  for await (const event of streamEvents(TRANSCRIPTION, form, signal)) {
    turn.addAnswer(event.delta ?? "");
    turn.countTime();
  }
  if (!turn.answer) turn.note("no speech was heard");
}

function on(target, type, handle) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    handle(event);
  });
}

on(element("key-form"), "submit", () => connect(element("key").value.trim()));
on(element("composer"), "submit", ask);
on(element("transcribe"), "click", transcribe);
on(element("stop"), "click", () => running.abort());
on(element("attach"), "click", () => element("picker").click());
on(element("picker"), "change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that choosing the same file again is a change
});
on(element("new-chat"), "click", () => {
  history = [];
  [...element("turns").children].forEach(discard);
  showError("");
  showControls();
});
element("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
});
document.addEventListener("paste", ({ clipboardData }) => {
  // A word processor copies a picture of the text beside the text.
  if (clipboardData.files.length && !clipboardData.types.includes("text/rtf")) attach(clipboardData.files);
});
on(document, "dragover", () => document.body.classList.add("dragging"));
on(document, "dragleave", () => document.body.classList.remove("dragging"));
on(document, "drop", ({ dataTransfer }) => {
  document.body.classList.remove("dragging");
  attach(dataTransfer.files);
});

connect();
