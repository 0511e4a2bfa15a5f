// Follows the server's status, and asks for an API key when the server wants one.

import { startChat } from "./chat.js";
import { showReplicas } from "./replicas.js";
import { getStatus, hasKey, Refusal, useKey } from "./server.js";

const POLL_MILLISECONDS = 1000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");

function showHealth(text) {
  if (byId("health").textContent === text) return; // A screen reader would say it again.
  byId("health").textContent = text;
  byId("health").classList.toggle("good", text === "ready");
}

function showStatus(status) {
  const ready = status.replicas.some((replica) => replica.state === "REPLICA_STATE_READY");
  showHealth(status.draining ? "shutting down" : ready ? "ready" : "no replica is ready");
  byId("model").textContent = status.model;
  showReplicas(status);
  if (main.hidden) {
    main.hidden = false;
    byId("message").focus();
  }
}

async function askForKey() {
  const form = byId("key-form");
  showHealth("");
  main.hidden = true;
  form.hidden = false;
  byId("key-error").textContent = hasKey() ? "The server does not know that key." : "";
  byId("key").select();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  useKey(byId("key").value.trim());
  form.hidden = true;
}

byId("no-script").remove();
byId("key-form").addEventListener("submit", (event) => event.preventDefault());
startChat();
for (;;) {
  try {
    showStatus(await getStatus());
  } catch (failure) {
    if (failure.status === 401) {
      await askForKey();
      continue;
    }
    showHealth(failure instanceof Refusal ? failure.message : "the server does not answer");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
