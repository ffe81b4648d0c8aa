// A microphone track in, and a converted track out. This file has no dependencies.
//
//   const changer = new VoiceChanger({ url: "https://voice.example", voice: "lark" });
//   await changer.init({ track });
//   send(changer.processedTrack);
//
// It has the shape of a LiveKit track processor. The microphone is wired only to the network, so
// on any failure the converted track is silent.

const PASSING = new Set(["full", "rate_limited", "draining", "unavailable", "internal", "idle", "network"]);
const FIRST_RETRY_MS = 200, LAST_RETRY_MS = 3000, CONNECT_MS = 8000, HUNG_MS = 3000;
const GATHER_MS = 1500;
const WARM_UP_SECONDS = 0.3, FADE_SECONDS = 0.03; // of a handover

const endpoint = (url, path) => new URL(url, location).href.replace(/\/$/, "") + path;

export class ServiceError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** `fetch`, with the service's problem details thrown as a ServiceError. */
export async function request(url, options) {
  const reply = await fetch(url, options).catch(() => {
    throw new ServiceError("network", "The server cannot be reached.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ code: "network", detail: reply.statusText }));
  throw new ServiceError(problem.code, problem.detail);
}

/** Fires "state" when `state` changes: connecting, live, reconnecting, failed or closed. */
export class VoiceChanger extends EventTarget {
  name = "meanvc";
  state = "closed";
  /** The latest failure, as a ServiceError. */
  error;
  processedTrack;
  #options; #context; #microphone; #input; #output; #loaded; #current; #retry;
  #attempts = 0;
  #legs = new Set();

  /**
   * @param {object} options
   * @param {string} options.voice
   * @param {string} [options.url] The service. By default, the one that served this file.
   * @param {"websocket" | "webrtc"} [options.transport]
   * @param {string} [options.model]
   * @param {string} [options.profile]
   * @param {number} [options.pitch] Semitones.
   * @param {() => Promise<string>} [options.token] Called for each connection.
   * @param {RTCIceServer[]} [options.iceServers]
   */
  constructor(options) {
    super();
    this.#options = { url: new URL(".", import.meta.url), transport: "websocket", ...options };
  }

  /**
   * Resolves as soon as `processedTrack` exists, which is silent until the state is live. It does
   * not reject for want of a server, since LiveKit would then go on sending the microphone.
   */
  async init({ track }) {
    let context = new AudioContext({ latencyHint: "interactive" });
    if (context.sampleRate > 48000) {
      context.close();
      context = new AudioContext({ latencyHint: "interactive", sampleRate: 48000 });
    }
    context.onstatechange = () => context.state === "suspended" && context.resume();
    this.#context = context;
    this.#input = new GainNode(context, { channelCount: 1, channelCountMode: "explicit" });
    this.#output = new MediaStreamAudioDestinationNode(context, { channelCount: 1 });
    [this.processedTrack] = this.#output.stream.getAudioTracks();
    const source = new Blob([`(${worklet})()`], { type: "text/javascript" });
    this.#loaded = context.audioWorklet.addModule(URL.createObjectURL(source));
    this.#loaded.catch(() => {}); // connecting reports it, unless this is destroyed first
    this.restart({ track });
    this.#setState("connecting");
    this.#reconnect(0);
  }

  /** Take another microphone. The connection and `processedTrack` stay. */
  async restart({ track }) {
    this.#microphone?.disconnect();
    this.#microphone = this.#context.createMediaStreamSource(new MediaStream([track]));
    this.#microphone.connect(this.#input);
  }

  async destroy() {
    if (this.state === "closed") return;
    this.#setState("closed");
    this.#attempts++;
    clearTimeout(this.#retry);
    for (const leg of this.#legs) leg.close();
    this.processedTrack.stop();
    await this.#context.close();
  }

  /** Change voice, pitch, model, profile or transport, with no break. After a failure, this tries again. */
  update(changes) {
    const before = this.#options;
    const { voice, pitch } = (this.#options = { ...before, ...changes });
    const moved = ["model", "profile", "transport"].some((name) => this.#options[name] !== before[name]);
    if (!moved) for (const leg of this.#legs) leg.send({ type: "update", voice, pitch });
    if (this.state === "failed" || (moved && this.state !== "closed")) this.#reconnect(0);
  }

  /** Milliseconds that the network, the server and buffering add, if live. */
  async delayMs() {
    return this.state === "live" ? this.#current.delayMs() : undefined;
  }

  async #connect() {
    const attempt = ++this.#attempts, outdated = () => attempt !== this.#attempts;
    const [token] = await Promise.all([this.#options.token?.(), this.#loaded]);
    if (outdated()) return;
    const Leg = this.#options.transport === "webrtc" ? RtcLeg : SocketLeg;
    const leg = new Leg(this.#input, this.#output);
    this.#legs.add(leg);
    leg.ended.then(() => this.#legs.delete(leg));
    const refusal = await leg.start(this.#options, token);
    if (outdated()) return leg.close();
    if (refusal) throw refusal;
    this.#handOver(leg);
    this.update({}); // with whatever changed meanwhile
    leg.onUpdateFailed = () => setTimeout(() => leg.closed || this.update({}), LAST_RETRY_MS);
    leg.onDraining = () => leg === this.#current && this.#reconnect(0);
    if (leg.draining) leg.onDraining();
    leg.ended.then((error) => leg === this.#current && this.#fail(error, FIRST_RETRY_MS));
  }

  /** The old leg is heard until the new one is in its stride. */
  #handOver(leg) {
    const old = this.state === "live" ? this.#current : undefined;
    const at = this.#context.currentTime + (old ? WARM_UP_SECONDS : 0);
    leg.volume.gain.setTargetAtTime(1, at, FADE_SECONDS / 3);
    old?.volume.gain.setTargetAtTime(0, at, FADE_SECONDS / 3);
    setTimeout(() => old?.close(), 2000 * WARM_UP_SECONDS);
    this.#current = leg;
    this.#setState("live");
  }

  #reconnect(waitMs) {
    clearTimeout(this.#retry);
    const nextMs = Math.min(2 * waitMs || FIRST_RETRY_MS, LAST_RETRY_MS);
    const attempt = () => this.#connect().catch((error) => this.#fail(error, nextMs));
    this.#retry = setTimeout(attempt, waitMs * (0.5 + Math.random() / 2));
  }

  #fail(error, retryMs) {
    if (this.state === "closed") return;
    this.error = error;
    // An error that is not the service's, such as from fetching a token, may pass too.
    const passing = !(error instanceof ServiceError) || PASSING.has(error.code);
    if (!this.#current || this.#current.closed) this.#setState(passing ? "reconnecting" : "failed");
    if (passing) this.#reconnect(error.code === "draining" ? FIRST_RETRY_MS : retryMs);
  }

  #setState(state) {
    this.state = state;
    this.dispatchEvent(new Event("state"));
  }
}

/** One connection. Its subclasses give `open`, `send`, `release` and `delayMs`. */
class Leg {
  closed = false;
  #end; #becomeReady;

  constructor(input, output) {
    this.input = input;
    this.context = input.context;
    this.volume = new GainNode(this.context, { gain: 0 });
    this.volume.connect(output);
    this.ended = new Promise((resolve) => (this.#end = resolve));
  }

  /** Resolves when ready, or else with the error. */
  async start(options, token) {
    const ready = new Promise((resolve) => (this.#becomeReady = resolve));
    const timer = setTimeout(() => this.close(), CONNECT_MS);
    const { voice, model, profile, pitch } = options;
    const given = Object.entries({ voice, model, profile, pitch }).filter(([, value]) => value != null);
    this.open(options, new URLSearchParams(given), token).catch((error) => this.close(error));
    const error = await Promise.race([ready, this.ended]);
    clearTimeout(timer);
    return error;
  }

  onText(text) {
    const message = JSON.parse(text);
    if (message.type === "ready") {
      this.ready = message;
      this.#becomeReady();
    } else if (message.type === "draining") {
      this.draining = true;
      this.onDraining?.();
    } else if (message.type === "update_failed") this.onUpdateFailed?.();
    else if (message.type === "error") this.close(new ServiceError(message.code, message.message));
  }

  close(error = new ServiceError("network", "The connection to the server failed.")) {
    if (this.closed) return;
    this.closed = true;
    this.volume.disconnect();
    this.release();
    this.#end(error);
  }
}

class SocketLeg extends Leg {
  #socket; #node; #delayMs;

  async open({ url }, query, token) {
    query.set("sample_rate", this.context.sampleRate);
    const address = endpoint(url, `/v1/stream?${query}`).replace(/^http/, "ws");
    const socket = (this.#socket = new WebSocket(address, token ? ["bearer", token] : []));
    socket.binaryType = "arraybuffer";
    socket.onclose = () => this.close();
    socket.onopen = () => this.#startAudio();
    socket.onmessage = ({ data }) =>
      typeof data === "string" ? this.onText(data) : this.#node.port.postMessage(data, [data]);
  }

  #startAudio() {
    this.#node = new AudioWorkletNode(this.context, "meanvc", { outputChannelCount: [1] });
    this.#node.port.onmessage = ({ data: { audio, behind } }) => {
      this.#delayMs = (1000 * behind) / this.context.sampleRate;
      if (this.#delayMs > HUNG_MS) this.close();
      else if (!this.closed) this.#socket.send(audio);
    };
    this.input.connect(this.#node).connect(this.volume);
  }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  release() {
    this.#socket?.close();
    this.#node?.port.postMessage("stop");
    if (this.#node) this.input.disconnect(this.#node);
  }

  async delayMs() {
    return this.#delayMs;
  }
}

class RtcLeg extends Leg {
  #peer; #channel; #sent; #player; #location;
  #buffered = { jitterBufferDelay: 0, jitterBufferEmittedCount: 0 };

  async open({ url, iceServers = [] }, query, token) {
    const peer = (this.#peer = new RTCPeerConnection({ iceServers, bundlePolicy: "max-bundle" }));
    this.#sent = new MediaStreamAudioDestinationNode(this.context, { channelCount: 1 });
    this.input.connect(this.#sent);
    peer.addTrack(this.#sent.stream.getAudioTracks()[0]);
    this.#channel = peer.createDataChannel("control");
    this.#channel.onmessage = ({ data }) => this.onText(data);
    this.#channel.onclose = () => this.close();
    peer.ontrack = ({ track }) => this.#play(new MediaStream([track]));
    peer.onconnectionstatechange = () => {
      if (["disconnected", "failed"].includes(peer.connectionState)) this.close();
    };
    await peer.setLocalDescription();
    // The server learns our address from our own checks. Only a relay's must be in the offer.
    const until = performance.now() + (iceServers.length ? GATHER_MS : 0);
    while (peer.iceGatheringState !== "complete" && performance.now() < until) {
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    if (this.closed) return;
    const reply = await request(endpoint(url, `/v1/webrtc?${query}`), {
      method: "POST",
      headers: { "Content-Type": "application/sdp", ...(token && { Authorization: `Bearer ${token}` }) },
      body: peer.localDescription.sdp,
    });
    this.#location = endpoint(url, reply.headers.get("Location"));
    if (this.closed) return this.#hangUp();
    await peer.setRemoteDescription({ type: "answer", sdp: await reply.text() });
  }

  #play(stream) {
    // Chromium decodes a remote track only while a media element holds it.
    this.#player = Object.assign(new Audio(), { muted: true, srcObject: stream });
    this.#player.play().catch(() => {});
    this.context.createMediaStreamSource(stream).connect(this.volume);
  }

  #hangUp() {
    if (this.#location) fetch(this.#location, { method: "DELETE", keepalive: true }).catch(() => {});
  }

  send(message) {
    if (this.#channel?.readyState === "open") this.#channel.send(JSON.stringify(message));
  }

  release() {
    this.#hangUp();
    this.#peer?.close();
    if (this.#player) this.#player.srcObject = null;
    if (this.#sent) this.input.disconnect(this.#sent);
  }

  /** The browser's own measures of the round trip and its jitter buffer, and the known rest. */
  async delayMs() {
    const OPUS_BOTH_WAYS_MS = 13, stats = [...(await this.#peer.getStats()).values()];
    const pair = stats.find((entry) => entry.type === "candidate-pair" && entry.nominated);
    const before = this.#buffered, now = stats.find((entry) => entry.type === "inbound-rtp");
    if (!now) return undefined;
    this.#buffered = now;
    const emitted = now.jitterBufferEmittedCount - before.jitterBufferEmittedCount;
    const buffer = (now.jitterBufferDelay - before.jitterBufferDelay) / (emitted || 1);
    return this.ready.delay_ms + OPUS_BOTH_WAYS_MS + 1000 * (buffer + (pair?.currentRoundTripTime ?? 0));
  }
}

// Runs on the audio thread, from its own source text, so it can use nothing outside itself.
function worklet() {
  const FRAME = Math.round(sampleRate / 50), SPARE = Math.round(sampleRate * 0.004);

  registerProcessor("meanvc", class extends AudioWorkletProcessor {
    frame = new Int16Array(FRAME);
    ring = new Int16Array(2 ** 17);
    captured = 0; received = 0; played = 0;
    least = Infinity; excess = 0; // the fewest samples held lately are delay that nothing needed
    running = true;

    constructor() {
      super();
      this.port.onmessage = ({ data }) => {
        if (data === "stop") this.running = false;
        else for (const sample of new Int16Array(data)) this.ring[this.received++ % 2 ** 17] = sample;
      };
    }

    process([[heard]], [[output]]) {
      for (let index = 0; index < output.length; index++) {
        this.capture(heard?.[index] ?? 0);
        if (this.played < this.received) output[index] = this.ring[this.played++ % 2 ** 17] / 32768;
      }
      this.least = Math.min(this.least, this.received - this.played);
      this.shedDelay(output);
      return this.running;
    }

    capture(sample) {
      this.frame[this.captured++ % FRAME] = Math.max(-32768, Math.min(32767, sample * 32768));
      if (this.captured % FRAME) return;
      this.port.postMessage({ audio: this.frame.slice(), behind: this.captured - this.played });
    }

    /** A little is dropped only in a pause, where it cannot be heard. */
    shedDelay(output) {
      if (this.captured % (25 * FRAME) < output.length) {
        [this.excess, this.least] = [this.least - SPARE, Infinity];
      }
      const quiet = output.every((sample) => Math.abs(sample) < 0.003);
      if (this.excess > (quiet ? SPARE : 3 * FRAME)) {
        this.played = Math.min(this.played + this.excess, this.received);
        [this.excess, this.least] = [0, Infinity];
      }
    }
  });
}
