// The playground. Whatever a user or the server wrote reaches the page only as text.

import { request, ServiceError, VoiceChanger } from "./meanvc.js";
import { Scope } from "./scope.js";

const $ = (id) => document.getElementById(id);
const RECORDING_SECONDS = 10;
const EXPLANATIONS = {
  NotAllowedError: "The microphone is blocked. Allow it in the address bar's site settings, then try again.",
  NotFoundError: "No microphone was found. Plug one in, then try again.",
  NotReadableError: "The microphone is in use by another program.",
  unauthorised: "This server needs an API key. Enter one at the top of the page.",
};
const STATES = { connecting: "Connecting…", live: "Live. Say something." };

const scopes = [new Scope($("heard"), [96, 165, 250]), new Scope($("said"), [251, 176, 64])];
let session, recorder, reference = [], models = [];

function api(path, options = {}) {
  const key = $("key").value.trim();
  return request(`v1/${path}`, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

function say(status, text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

function explain(status, error) {
  if (error.code === "unauthorised") $("key-form").hidden = false;
  say(status, EXPLANATIONS[error.code] ?? EXPLANATIONS[error.name] ?? error.message, true);
}

/** An event handler that shows its own failure, and ignores events while it works. */
function handler(status, action) {
  return async (event) => {
    event?.preventDefault();
    if (status.ariaBusy === "true") return;
    status.ariaBusy = "true";
    try {
      await action(event);
    } catch (error) {
      explain(status, error);
    } finally {
      status.ariaBusy = "false";
    }
  };
}

function formOf(fields) {
  const form = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) form.append(name, value);
  }
  return form;
}

async function openMicrophone(audio) {
  if (!navigator.mediaDevices) {
    throw new ServiceError("insecure", "A browser gives the microphone only to pages on HTTPS or localhost.");
  }
  return navigator.mediaDevices.getUserMedia({ audio });
}

function choices() {
  const { pitch = 0, ...chosen } = Object.fromEntries(new FormData($("choices")));
  return { ...chosen, pitch: Number(pitch) };
}

// Voices

function voiceCard(voice) {
  const card = $("voice-card").content.cloneNode(true), remove = card.querySelector("button");
  card.querySelector("input").value = voice.voice_id;
  card.querySelector("strong").textContent = voice.name;
  card.querySelector("small").textContent =
    voice.description || (voice.reference ? `Enrolled, ${Math.round(voice.reference.pitch_hz)} Hz` : "Embedding");
  remove.hidden = voice.preset;
  remove.ariaLabel = `Delete ${voice.name}`;
  remove.onclick = handler($("voice-status"), async () => {
    if (!confirm(`Delete the voice “${voice.name}” for good?`)) return;
    await api(`voices/${voice.voice_id}`, { method: "DELETE" });
    await loadVoices(choices().voice);
  });
  return card;
}

async function loadVoices(wanted) {
  const voices = [];
  for (let after = ""; after !== null; ) {
    const page = await (await api(`voices?${new URLSearchParams({ after, limit: 500 })}`)).json();
    voices.push(...page.voices);
    after = page.next;
  }
  $("voices").replaceChildren(...voices.map(voiceCard));
  const inputs = [...$("voices").querySelectorAll("input")];
  (inputs.find((input) => input.value === wanted) ?? inputs[0]).checked = true;
  say($("voice-status"), "");
  applyChoices();
}

async function loadModels() {
  ({ models } = await (await api("models")).json());
  $("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  $("model-choice").hidden = models.length < 2;
}

function applyChoices() {
  $("pitch").disabled = !models[$("model").selectedIndex]?.shifts_pitch;
  const { pitch } = choices();
  $("pitch-shown").value = `${pitch > 0 ? "+" : ""}${pitch}`;
  session?.changer.update(choices());
}

// Live

function whileReconnecting(error) {
  if (error.code === "full") return "The server is full. Waiting for a place…";
  return `Reconnecting…${choices().transport === "webrtc" ? " If this lasts, try WebSocket." : ""}`;
}

async function goLive() {
  const microphone = await openMicrophone({ echoCancellation: true, noiseSuppression: false });
  const token = async () => (await (await api("tokens", { method: "POST" })).json()).token;
  const changer = new VoiceChanger({ ...choices(), token });
  const [track] = microphone.getAudioTracks(), context = new AudioContext();
  const giveUp = (error) => endLive().then(() => explain($("live-status"), error));
  track.onended = () => giveUp(new Error("The microphone was disconnected."));
  changer.addEventListener("state", () => {
    if (changer.state === "failed") giveUp(changer.error);
    else if (changer.state === "reconnecting") say($("live-status"), whileReconnecting(changer.error));
    else say($("live-status"), STATES[changer.state] ?? "");
  });
  session = { microphone, changer, context };
  await changer.init({ track });
  $("speaker").srcObject = new MediaStream([changer.processedTrack]);
  scopes[0].watch(context.createMediaStreamSource(microphone));
  scopes[1].watch(context.createMediaStreamSource($("speaker").srcObject));
  session.timer = setInterval(async () => {
    const delay = await changer.delayMs();
    $("delay").textContent = delay ? Math.round(delay) : "–";
  }, 500);
  $("live").textContent = "Stop";
}

async function endLive() {
  const { microphone, changer, context, timer } = session;
  session = undefined;
  clearInterval(timer);
  for (const stoppable of [...scopes, ...microphone.getTracks()]) stoppable.stop();
  await Promise.all([changer.destroy(), context.close()]);
  $("live").textContent = "Go live";
  $("delay").textContent = "–";
}

// Enrolment

function useReference(files) {
  reference = [...files];
  say($("enrol-status"), `Ready: ${reference.map((file) => file.name).join(", ")}`);
}

async function record() {
  // Processing that helps a call would change the voice being learnt.
  const raw = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const microphone = await openMicrophone(raw);
  recorder = new MediaRecorder(microphone);
  const timer = setTimeout(() => recorder.stop(), 1000 * RECORDING_SECONDS);
  recorder.ondataavailable = ({ data }) => {
    clearTimeout(timer);
    for (const track of microphone.getTracks()) track.stop();
    recorder = undefined;
    $("record").textContent = "Record";
    useReference([new File([data], "your recording")]);
  };
  recorder.start();
  $("record").textContent = "Stop recording";
  say($("enrol-status"), `Recording for ${RECORDING_SECONDS} seconds. Talk as you usually do.`);
}

async function enrol() {
  if (!reference.length) throw new Error("Record a voice or choose a clip first.");
  say($("enrol-status"), "Listening…");
  const body = formOf({ name: $("name").value, consent: $("consent").checked, files: reference });
  const voice = await (await api("voices", { method: "POST", body })).json();
  const { speech_seconds, snr_db, clipped_percent } = voice.reference;
  const noise = snr_db < 20 ? "noisy, so a quieter room would help" : "little noise";
  const clipping = clipped_percent > 0.1 ? `${clipped_percent}% clipped, so try it quieter` : "no clipping";
  reference = [];
  $("enrol").reset();
  await loadVoices(voice.voice_id);
  say($("enrol-status"), `Enrolled from ${speech_seconds} s of speech: ${noise} (${snr_db} dB), ${clipping}.`);
}

// Files

async function convert() {
  const [audio] = $("source").files, { voice, pitch, model, profile } = choices();
  say($("convert-status"), "Converting…");
  const started = performance.now(), body = formOf({ audio, voice, pitch, model, profile });
  const converted = await (await api("convert", { method: "POST", body })).blob();
  for (const [player, blob] of [[$("before"), audio], [$("after"), converted]]) {
    URL.revokeObjectURL(player.src);
    player.src = URL.createObjectURL(blob);
  }
  $("download").href = $("after").src;
  $("comparison").hidden = false;
  say($("convert-status"), `Converted in ${((performance.now() - started) / 1000).toFixed(1)} s.`);
}

const refresh = handler($("voice-status"), () => loadModels().then(() => loadVoices()));
$("key-form").onsubmit = refresh;
$("choices").oninput = applyChoices;
$("live").onclick = handler($("live-status"), () => (session ? endLive() : goLive()));
$("record").onclick = handler($("enrol-status"), () => (recorder ? recorder.stop() : record()));
$("clip").onchange = () => useReference($("clip").files);
$("enrol").ondragover = (event) => event.preventDefault();
$("enrol").ondrop = handler($("enrol-status"), (event) => useReference(event.dataTransfer.files));
$("enrol").onsubmit = handler($("enrol-status"), enrol);
$("convert").onsubmit = handler($("convert-status"), convert);
refresh();
