// A page with no screen, on a real client. It reads a command from each line of stdin, and
// answers with what the page would then show, in one shape for every client.

import { createInterface } from "node:readline";

const PLACE = { city: "Oslo" }; // what any tool of the page's gives
let thread;

function shownBy(ai, part) {
  if (part.type === "text" || part.type === "reasoning") {
    return [[part.type, part.providerMetadata?.trio_agents.agent, part.text]];
  }
  if (part.type === "data-output") return [["output", part.data]];
  if (!ai.isToolUIPart(part)) return [];
  const states = {
    "approval-requested": "waiting",
    "output-available": part.output?.status === "paused" ? "waiting" : "done",
    "output-denied": "denied",
    "output-error": "failed",
  };
  return [["call", ai.getToolName(part), part.input, states[part.state] ?? part.state]];
}

async function aiSdk(name, url) {
  const ai = await import(name);
  let [watch, finished] = [() => {}, () => {}];
  const state = {
    status: "ready",
    messages: [],
    snapshot: structuredClone,
    pushMessage: (message) => (state.messages.push(message), watch()),
    popMessage: () => state.messages.pop(),
    replaceMessage: (at, message) => ((state.messages[at] = message), watch()),
  };
  const chat = new (class extends ai.AbstractChat {})({
    id: thread,
    state,
    transport: new ai.DefaultChatTransport({ api: url }),
    sendAutomaticallyWhen: (all) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(all) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(all),
    onToolCall: ({ toolCall: { toolName, toolCallId } }) =>
      void chat.addToolOutput({ tool: toolName, toolCallId, output: PLACE }),
    onFinish: () => setTimeout(finished),
  });
  const asked = () => chat.messages.filter((message) => message.role === "user");
  return {
    say: (text, image) => {
      const file = { type: "file", mediaType: "image/png", url: `data:image/png;base64,${image}` };
      return chat.sendMessage({ text, files: image ? [file] : [] });
    },
    edit: (at, text) => chat.sendMessage({ text, messageId: asked()[at].id }),
    regenerate: () => chat.regenerate(),
    decide: (approved, reason) =>
      new Promise((resolve) => {
        finished = resolve;
        for (const { state, approval } of chat.lastMessage.parts) {
          if (state !== "approval-requested") continue;
          chat.addToolApprovalResponse({ id: approval.id, approved, reason });
        }
      }),
    stop: () => chat.stop(),
    load: (messages) => (chat.messages = messages),
    resume: () => chat.resumeStream(),
    messages: () => chat.messages,
    replyId: () => chat.lastMessage.id,
    watch: (callback) => (watch = callback),
    error: () => (chat.status === "ready" ? undefined : `${chat.status}: ${chat.error?.message}`),
    shown: () =>
      chat.messages.flatMap(({ role, parts }) =>
        role === "user"
          ? [["user", parts.at(-1).text]]
          : parts.flatMap((part) => shownBy(ai, part)),
      ),
  };
}

async function agUi(url) {
  const { HttpAgent } = await import("@ag-ui/client");
  let [error, output, runId, isResuming, calls] = [];
  const agent = new (class extends HttpAgent {
    requestInit(input) {
      runId = input.runId;
      return isResuming ? { signal: this.abortController.signal } : super.requestInit(input);
    }
  })({ url, threadId: thread });
  async function resumeRun() {
    [isResuming, agent.pendingInterrupts] = [true, []];
    const response = await send(`${url}/${thread}/stream`);
    globalThis.fetch = () => ((globalThis.fetch = lossy), Promise.resolve(response));
    if (response.status === 204) globalThis.fetch();
    else await run();
    isResuming = false;
  }
  async function run(parameters) {
    [error, output] = ["the stream had no end", undefined];
    const subscriber = {
      onRunFinishedEvent: ({ event }) =>
        void ([error, output, calls] = [undefined, event.result, event.outcome?.pendingToolCallIds]),
      onRunErrorEvent: ({ event }) => void (error = event.message),
    };
    await agent.runAgent(parameters, subscriber).catch((thrown) => (error = thrown.message));
    if (!calls) return;
    for (const toolCallId of calls.splice(0)) {
      const content = JSON.stringify(PLACE);
      agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content });
    }
    [calls, isResuming] = [];
    await run();
  }
  function rewind(at, content) {
    const message = agent.messages.filter(({ role }) => role === "user").at(at);
    const before = agent.messages.slice(0, agent.messages.indexOf(message));
    agent.setMessages([...before, { ...message, content: content ?? message.content }]);
    return run();
  }
  // From the messages, and not from `pendingInterrupts`, which a reload empties.
  const resume = (answer) =>
    agent.messages
      .slice(agent.messages.findLastIndex(({ role }) => role === "assistant"))
      .filter(({ activityType, content }) => activityType === "approval" && content.isPending)
      .map(({ content: { interruptId } }) => ({ interruptId, ...answer }))
      .concat(agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...answer })))
      .filter((each, at, all) => all.findIndex((it) => it.interruptId === each.interruptId) === at);
  function callShown({ id, function: { name, arguments: text } }) {
    const result = agent.messages.find(({ toolCallId }) => toolCallId === id)?.content;
    const failure = result?.includes("denied") ? "denied" : "failed";
    const state = result === undefined ? "waiting" : result.includes('"error"') ? failure : "done";
    return ["call", name, JSON.parse(text), state];
  }
  function messageShown({ role, name, content, toolCalls = [] }) {
    if (role === "user") return [["user", content.at(-1).text ?? content]];
    if (role === "reasoning") return [["reasoning", undefined, content]];
    if (role === "tool" || role === "activity") return [];
    return [...(content ? [["text", name, content]] : []), ...toolCalls.map(callShown)];
  }
  return {
    say: (text, image) => {
      const source = { type: "data", mimeType: "image/png", value: image };
      const content = image ? [{ type: "image", source }, { type: "text", text }] : text;
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
      return run({ resume: resume({ status: "cancelled" }) });
    },
    edit: rewind,
    regenerate: () => rewind(-1),
    decide: (approved, reason) =>
      run({ resume: resume({ status: "resolved", payload: { approved, reason } }) }),
    stop: () => agent.abortRun(),
    load: (messages) => agent.setMessages(messages),
    resume: resumeRun,
    messages: () => agent.messages,
    replyId: () => runId,
    watch: (callback) => agent.subscribe({ onMessagesChanged: () => void callback() }),
    error: () => error,
    shown: () => [
      ...agent.messages.flatMap(messageShown),
      ...(typeof output === "object" ? [["output", output]] : []),
    ],
  };
}

const client = process.argv[2];
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
let page;
// With `twice`, the first answer is read to its end and lost, and the same post is sent again.
let isLossy = false;
const send = globalThis.fetch;
const lossy = async (...request) => {
  if (isLossy) await (await send(...request)).text();
  return send(...request);
};
globalThis.fetch = lossy;
let address;
const newPage = () => (client === "ag-ui" ? agUi(address) : aiSdk(client, address));
const commands = {
  async twice(name, ...values) {
    isLossy = true;
    await page[name](...values);
    isLossy = false;
  },
  async open(url, id = crypto.randomUUID()) {
    [address, thread] = [url, id];
    page = await newPage();
  },
  async reload() {
    page = await newPage();
    page.load(await (await send(`${address}/${thread}/history`)).json());
    await page.resume();
  },
  // Once the page shows `word`, do `then`: a command, or a post to that address.
  async at(word, then, name, ...values) {
    let acted;
    const url = `${then}/${thread}/stop?run_id=`;
    page.watch(() => {
      if (acted || !JSON.stringify(page.shown()).includes(word)) return;
      acted = Promise.resolve(page[then] ? page[then]() : send(url + page.replyId(), { method: "POST" }));
    });
    await page[name](...values);
    await acted;
  },
  sayAndStop: (text, word) => commands.at(word, "stop", "say", text),
};
for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...values] = JSON.parse(line);
  await (commands[name] ?? page[name])(...values);
  const [shown, messages, error] = [page.shown(), page.messages(), page.error()];
  console.log(JSON.stringify({ shown, messages, error, warnings: warnings.splice(0) }));
}
