// The conversation: sending a message, and asking again to compare the answers.

import { Answer } from "./answer.js";
import { streamChat } from "./server.js";

const byId = (id) => document.getElementById(id);
const turns = byId("turns");
const message = byId("message");

let history = [];
let running = null; // The AbortController of the answer that is streaming, if one is.

function setRunning(controller) {
  running = controller;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  for (const button of [byId("clear"), ...turns.querySelectorAll(".again")]) {
    button.disabled = running !== null;
  }
}

// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

// Streams the reply to `request` into `answer`, and shows any failure in `turn`.
async function stream(request, answer, turn, onChunk = () => {}) {
  const error = turn.querySelector(".error");
  error.textContent = "";
  setRunning(new AbortController());
  try {
    for await (const chunk of streamChat(request, running.signal)) {
      following(() => {
        answer.add(chunk.choices[0]);
        onChunk(chunk);
      });
    }
  } catch (failure) {
    if (!running.signal.aborted) following(() => (error.textContent = `Error: ${failure.message}`));
  }
  setRunning(null);
}

function newRequest(question) {
  const numberIn = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  return {
    messages: [...history, { role: "user", content: question }],
    seed: BigInt(byId("seed").value || crypto.getRandomValues(new Uint32Array(1))[0]),
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    logprobs: true,
    top_logprobs: 5,
    return_token_ids: true,
  };
}

async function askAgain(request, first, turn) {
  const box = turn.querySelector(".second");
  const verdict = turn.querySelector(".verdict");
  verdict.textContent = "";
  following(() => (box.hidden = false));
  const second = new Answer(box);
  // An answer that was cut short is compared as far as it went.
  const limit = first.finishReason === null ? { max_tokens: first.tokens.length } : {};
  await stream({ ...request, ...limit }, second, turn);
  box.hidden = second.tokens.length === 0;
  if (second.finishReason === null) return;
  const difference = first.firstDifference(second);
  verdict.classList.toggle("differs", difference >= 0);
  following(() => {
    verdict.textContent =
      difference >= 0
        ? `The answers differ, from token ${difference + 1} on.`
        : `The same answer: all ${second.tokens.length} tokens and probabilities, bit for bit.`;
  });
}

async function ask(question) {
  const request = newRequest(question);
  const turn = byId("turn-template").content.firstElementChild.cloneNode(true);
  const part = (name) => turn.querySelector(`.${name}`);
  part("question").textContent = question;
  part("seed").textContent = request.seed;
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;

  const answer = new Answer(part("first"));
  const repeat = { ...request };
  await stream(request, answer, turn, (chunk) => {
    // A template may print the date, and bits are equal only under one fingerprint.
    repeat.unix_time = chunk.created;
    repeat.fingerprint = chunk.system_fingerprint;
    part("fingerprint").textContent = chunk.system_fingerprint;
    const ending = answer.finishReason === "length" ? ", which was the limit" : "";
    part("count").textContent = `${answer.tokens.length}${ending}`;
    turn.querySelector("footer").hidden = false;
  });
  if (answer.tokens.length === 0) {
    // Nothing came, so the message is not part of the conversation, and can be sent again.
    turn.querySelector("footer").hidden = true;
    if (part("error").textContent === "") turn.remove();
    message.value ||= question;
    return;
  }
  history = [...request.messages, { role: "assistant", content: answer.text }];
  part("again").addEventListener("click", () => askAgain(repeat, answer, turn));
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = message.value;
    if (running !== null || question.trim() === "") return;
    message.value = "";
    ask(question);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    history = [];
    turns.replaceChildren();
    message.focus();
  });
}
