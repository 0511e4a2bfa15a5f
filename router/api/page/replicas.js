// A card for each replica, with plots of its last minute.

const WINDOW_SECONDS = 60;

class Plot {
  #figure;
  #points = [];

  constructor(figure) {
    this.#figure = figure;
  }

  add(seconds, value, label) {
    this.#points = this.#points.filter((point) => seconds - point.seconds <= WINDOW_SECONDS);
    this.#points.push({ seconds, value });
    const peak = Math.max(...this.#points.map((point) => point.value));
    // The picture is 100 by 100, with now at its right edge.
    const x = (point) => 100 - (100 * (seconds - point.seconds)) / WINDOW_SECONDS;
    const y = (point) => 97 - (92 * point.value) / Math.max(peak, 1);
    const line = this.#points.map((point) => `${x(point)},${y(point)}`).join(" ");
    const area = `${x(this.#points[0])},100 ${line} 100,100`;
    this.#figure.querySelector("polyline").setAttribute("points", line);
    this.#figure.querySelector("polygon").setAttribute("points", area);
    this.#figure.querySelector("b").textContent = label;
    this.#figure.querySelector(".peak").textContent = `peak ${Math.round(peak)}`;
  }
}

class ReplicaCard {
  element = document.getElementById("replica-template").content.firstElementChild.cloneNode(true);

  #speed = new Plot(this.element.querySelector(".speed"));
  #load = new Plot(this.element.querySelector(".load"));
  #last = null; // When it was last updated, and its count of tokens then.

  update(replica, seconds) {
    const part = (name) => this.element.querySelector(`.${name}`);
    const state = replica.state.replace("REPLICA_STATE_", "").toLowerCase();
    part("address").textContent = replica.address;
    part("state").textContent = state;
    part("state").classList.toggle("good", state === "ready");
    part("error").textContent = replica.refusal;

    const { running_requests: running, queued_requests: queued } = replica;
    this.#load.add(seconds, running + queued, `${running} running, ${queued} queued`);
    const held = Math.round((100 * replica.held_tokens) / replica.cache_tokens);
    part("cache").textContent =
      replica.cache_tokens > 0
        ? `KV cache: ${held}% of ${replica.cache_tokens.toLocaleString("en")} tokens in use`
        : "";

    const tokens = Number(replica.completion_tokens);
    const last = this.#last ?? { seconds: -Infinity, tokens };
    // The count starts over when the router does.
    const speed = Math.max(0, tokens - last.tokens) / (seconds - last.seconds);
    this.#speed.add(seconds, speed, Math.round(speed));
    this.#last = { seconds, tokens };
  }
}

const cards = new Map(); // By address.

export function showReplicas(status) {
  const seconds = performance.now() / 1000;
  const addresses = new Set(status.replicas.map((replica) => replica.address));
  for (const [address, card] of cards) {
    if (addresses.has(address)) continue;
    card.element.remove();
    cards.delete(address);
  }
  for (const replica of status.replicas) {
    if (!cards.has(replica.address)) {
      cards.set(replica.address, new ReplicaCard());
      document.getElementById("replicas").append(cards.get(replica.address).element);
    }
    cards.get(replica.address).update(replica, seconds);
  }
  const served = Number(status.completion_tokens).toLocaleString("en");
  document.getElementById("totals").textContent = `${served} tokens served`;
}
