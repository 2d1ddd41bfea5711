// `useChat`, kept in step with the server, which alone knows what is in a thread.

import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect, useEffectEvent, useRef, useState } from "react";
import { get, PAGE_SIZE, request, RETRY_MS } from "./api.js";
import { isQuestion } from "./messages.jsx";

const otherTabs = new BroadcastChannel("threads");
const sizeOf = ({ parts }) => parts.reduce((size, part) => size + 1 + (part.text?.length ?? 0), 0);

export function useThread(id, onChange) {
  const url = `/api/chat/${id}`;
  const [isLoaded, setLoaded] = useState(false);
  const [hasEarlier, setHasEarlier] = useState(false);
  const [isOffline, setOffline] = useState(false);
  const [isPosting, setPosting] = useState(false);
  const [problem, setProblem] = useState("");
  const post = useRef(null); // the post that the server has not yet taken
  const doubted = useRef(null); // the id of a message whose post got no answer
  const epoch = useRef(0); // a load is dropped if another, or a post, began after it

  const chat = useChat({
    id,
    resume: isLoaded,
    throttle: 50,
    transport: new DefaultChatTransport({
      // The server believes only the last message, so the rest need not travel.
      prepareSendMessagesRequest: ({ messages, trigger, messageId }) => ({
        body: { id, trigger, messageId, messages: messages.slice(-1) },
      }),
      async fetch(url, options) {
        const response = await request(url, options);
        if (options.method === "POST") taken();
        return response;
      },
    }),
    // Each answer goes at once, so that none is held in the page alone.
    sendAutomaticallyWhen: () => post.current !== null,
    onError(error) {
      if (post.current) takeBack(error);
      else setOffline(true);
    },
    onFinish({ message, finishReason, isAbort }) {
      if (isAbort) return;
      const hasEnded = Boolean(finishReason || message.metadata?.ending);
      setOffline(!hasEnded);
      if (hasEnded) load();
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";

  // Resuming builds the reply again from nothing. To draw that would lose the reader's place.
  const [drawn, setDrawn] = useState(chat.messages);
  const [last, lastDrawn] = [chat.messages.at(-1), drawn.at(-1)];
  const isSameReply = last?.role === "assistant" && last.id === lastDrawn?.id;
  const isCatchingUp = isBusy && isSameReply && sizeOf(last) < sizeOf(lastDrawn);
  if (!isCatchingUp && drawn !== chat.messages) setDrawn(chat.messages);

  /** Takes the newest messages from the server, and gives them unless it could not. */
  async function load() {
    if (post.current) return null;
    const mine = ++epoch.current;
    try {
      const newest = await get(url);
      if (mine !== epoch.current) return null;
      chat.setMessages((shown) => {
        const earlier = shown.findIndex((message) => message.id === newest[0]?.id);
        if (earlier === -1) setHasEarlier(newest.length >= PAGE_SIZE);
        return [...shown.slice(0, Math.max(earlier, 0)), ...newest];
      });
      if (newest.some((message) => message.id === doubted.current)) {
        doubted.current = null;
        setProblem("Your message arrived after all, so you need not send it again.");
      }
      setLoaded(true);
      setOffline(false);
      onChange();
      return newest;
    } catch {
      setOffline(true);
      return null;
    }
  }

  const catchUp = useEffectEvent(async ({ isFocusing } = {}) => {
    const newest = isBusy ? null : await load();
    // The reply may be sent again, which would take its buttons from under the focusing click.
    const mustKeepStill = isFocusing && newest?.at(-1)?.parts.some(isQuestion);
    if (newest && isLoaded && !mustKeepStill) chat.resumeStream();
  });

  useEffect(() => {
    const listening = new AbortController();
    const options = { signal: listening.signal };
    addEventListener("focus", () => catchUp({ isFocusing: true }), options);
    otherTabs.addEventListener("message", () => catchUp(), options);
    catchUp();
    return () => listening.abort();
  }, []);

  useEffect(() => {
    if (!isOffline) return;
    const timer = setInterval(() => catchUp(), RETRY_MS);
    return () => clearInterval(timer);
  }, [isOffline]);

  /** Wraps something that posts. Its result says whether the server took it. */
  function posting(action) {
    return (...args) => {
      if (post.current) return Promise.resolve(false);
      const { promise, resolve } = Promise.withResolvers();
      post.current = { before: chat.messages, resolve };
      epoch.current++;
      setPosting(true);
      setProblem("");
      chat.stop().then(() => action(...args)); // an attempt to resume may still be out
      return promise;
    };
  }

  function settle(isTaken) {
    post.current?.resolve(isTaken);
    post.current = null;
    setPosting(false);
  }

  function taken() {
    settle(true);
    setOffline(false);
    otherTabs.postMessage(id);
    onChange();
  }

  function takeBack(error) {
    const { before } = post.current;
    chat.setMessages((shown) => {
      doubted.current = shown.length > before.length ? shown.at(-1).id : null;
      return before;
    });
    setProblem(`That was not sent. ${error.message}`);
    settle(false);
  }

  const report = (what) => (error) => setProblem(`${what} ${error.message}`);

  // `chat.stop` would only stop listening. With the reply's id, a late stop spares a newer one.
  function stop() {
    const { role, id } = chat.messages.at(-1);
    const query = new URLSearchParams(role === "assistant" ? { reply: id } : {});
    return request(`${url}/stream?${query}`, { method: "DELETE" });
  }

  async function showEarlier() {
    const first = chat.messages[0].id;
    const earlier = await get(url, first);
    chat.setMessages((shown) => (shown[0]?.id === first ? [...earlier, ...shown] : shown));
    setHasEarlier(earlier.length >= PAGE_SIZE);
  }

  return {
    messages: drawn,
    isLoaded,
    isBusy,
    isPosting,
    isOffline,
    hasEarlier,
    problem,
    send: posting((text, messageId) => chat.sendMessage({ text, messageId })),
    regenerate: posting(() => chat.regenerate()),
    decide: posting(chat.addToolApprovalResponse),
    answer: posting(chat.addToolOutput),
    stop: () => stop().catch(report("The reply was not stopped.")),
    showEarlier: () => showEarlier().catch(report("They were not loaded.")),
  };
}
