// One streamed answer, shown with each token shaded by its probability. All that comes from the
// model goes into text nodes.

const details = document.getElementById("token-details");

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

// Lists the token's probability and the likeliest tokens at its place.
function showDetails(span, { text, logprob, alternatives }) {
  const row = (className, token, value) => {
    const line = element("div", className);
    line.append(element("code", "", JSON.stringify(token)), element("span", "", percent(value)));
    return line;
  };
  const others = alternatives.filter((other) => other.token !== text);
  details.replaceChildren(
    row("chosen", text, logprob),
    ...others.map((other) => row("muted", other.token, other.logprob)),
  );
  details.hidden = false;
  const { left, top, bottom } = span.getBoundingClientRect();
  const fitsBelow = bottom + details.offsetHeight + 8 < innerHeight;
  const rightmost = document.documentElement.clientWidth - details.offsetWidth - 8;
  details.style.left = `${Math.max(0, Math.min(left, rightmost))}px`;
  details.style.top = `${fitsBelow ? bottom + 4 : top - details.offsetHeight - 4}px`;
}

function shaded(text, piece) {
  const span = element("span", "token", text);
  span.style.setProperty("--doubt", 1 - Math.exp(piece.logprob));
  span.addEventListener("pointerover", (event) => {
    event.stopPropagation();
    showDetails(span, piece);
  });
  return span;
}

for (const name of ["pointerover", "wheel", "keydown"]) {
  document.addEventListener(name, () => (details.hidden = true), { passive: true });
}

export class Answer {
  tokens = []; // Each has an `id` and a `logprob`.
  text = "";
  finishReason = null;

  #reasoningBox = element("div", "reasoning muted");
  #textBox = element("div", "text");
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  // A piece is a token, or the several tokens that make up one character.
  #partialPiece = null;
  #unshownPieces = [];

  constructor(container) {
    this.#textBox.dir = "auto";
    container.replaceChildren(this.#reasoningBox, this.#textBox);
  }

  // Takes the one choice of a chunk.
  add({ delta, logprobs, token_ids: ids, finish_reason: finishReason }) {
    for (const [index, entry] of (logprobs?.content ?? []).entries()) {
      this.tokens.push({ id: ids[index], logprob: entry.logprob });
      this.#addToPiece(entry);
    }
    this.#show(delta.reasoning_content ?? "", this.#reasoningBox);
    this.#show(delta.content ?? "", this.#textBox);
    this.text += delta.content ?? "";
    this.finishReason = finishReason ?? this.finishReason;
  }

  // The index of the first token that is not the other answer's to the last bit, or -1.
  firstDifference(other) {
    for (let index = 0; index < Math.max(this.tokens.length, other.tokens.length); index++) {
      const [ours, theirs] = [this.tokens[index], other.tokens[index]];
      if (ours?.id !== theirs?.id || ours.logprob !== theirs.logprob) return index;
    }
    return -1;
  }

  #addToPiece({ bytes, logprob, top_logprobs: alternatives }) {
    const piece = this.#partialPiece ?? { logprob: 0, alternatives };
    piece.logprob += logprob;
    piece.text = this.#decoder.decode(new Uint8Array(bytes), { stream: true });
    this.#partialPiece = piece.text === "" ? piece : null;
    if (piece.text !== "") this.#unshownPieces.push(piece);
  }

  // The server's text is what is shown. It may come later than its tokens, lacks markers such as
  // <think>, and may lack a token's leading space.
  #show(text, box) {
    while (text !== "" && this.#unshownPieces.length > 0) {
      const piece = this.#unshownPieces.shift();
      let part = [piece.text, piece.text.trimStart()].find((start) => text.startsWith(start));
      if (!part && this.#unshownPieces.length === 0) part = text;
      if (!part) continue;
      box.append(shaded(part, piece));
      text = text.slice(part.length);
    }
    if (text !== "") box.append(text);
  }
}
