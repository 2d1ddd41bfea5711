// One conversation: its messages, and the box to write in.

import { useEffect, useLayoutEffect, useRef, useState } from "react";
import { FreshButton, TextBox } from "./controls.jsx";
import { isQuestion, markOf, Reply, Said, sentenceOf, textOf } from "./messages.jsx";
import { useThread } from "./use-thread.js";

const SUGGESTIONS = ["When will my lamp arrive?", "Please refund my kettle.", "I want a refund."];

/** Keeps the end of `log` in view, until the user scrolls up. */
function useFollowing(log) {
  const [isFollowing, setFollowing] = useState(true);
  const lastTop = useRef(0);

  function look() {
    const { scrollTop, scrollHeight, clientHeight } = log.current;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < 2;
    const hasLeft = !isAtEnd && scrollTop < lastTop.current;
    if (isAtEnd || hasLeft) setFollowing(isAtEnd);
    lastTop.current = scrollTop;
    return hasLeft;
  }

  function keepUp() {
    // Look first: a scroll is reported only at the next frame, and a word may come before that.
    if (!isFollowing || look()) return;
    log.current.scrollTop = log.current.scrollHeight;
    lastTop.current = log.current.scrollTop;
  }

  useLayoutEffect(() => {
    keepUp();
    addEventListener("resize", keepUp); // as when a phone's keyboard comes up
    return () => removeEventListener("resize", keepUp);
  });
  return { isFollowing, onScroll: look, follow: () => setFollowing(true) };
}

/** For a screen reader: a reply once it is whole, and not word by word. */
function announcement({ messages, isBusy }, orders) {
  const last = messages.at(-1);
  if (isBusy) return "The desk is replying.";
  if (last?.role !== "assistant") return "";
  const question = last.parts.find(isQuestion);
  return [textOf(last), markOf(last) ?? (question && sentenceOf(question, orders, true))].join(" ");
}

export function Thread({ id, orders, onChange }) {
  const thread = useThread(id, onChange);
  const { messages, isLoaded, isBusy, isPosting, isOffline, problem } = thread;
  const [draft, setDraft] = useState("");
  const log = useRef();
  const box = useRef();
  const { isFollowing, onScroll, follow } = useFollowing(log);

  // A button goes once it is pressed, so the focus needs a new home. On a phone that is not the
  // box, which would bring up the keyboard.
  function refocus() {
    (matchMedia("(pointer: coarse)").matches ? log : box).current.focus({ preventScroll: true });
  }
  useEffect(refocus, []);

  function pressed(action) {
    return (...args) => {
      refocus();
      follow();
      return action?.(...args);
    };
  }
  const actions = {
    send: pressed(thread.send),
    regenerate: pressed(thread.regenerate),
    decide: pressed(thread.decide),
    answer: pressed(thread.answer),
  };

  async function submit(event) {
    event.preventDefault();
    if (isBusy || !isLoaded || !draft.trim()) return;
    setDraft("");
    if (!(await actions.send(draft))) setDraft((since) => (since ? `${draft}\n${since}` : draft));
  }

  function showEarlier() {
    log.current.focus({ preventScroll: true });
    thread.showEarlier();
  }

  return (
    <main>
      <div
        className="log"
        ref={log}
        onScroll={onScroll}
        role="log"
        aria-live="off"
        aria-label="Conversation"
        tabIndex={0}
      >
        {thread.hasEarlier && <button onClick={showEarlier}>Show earlier messages</button>}
        {isLoaded && messages.length === 0 && (
          <div className="welcome">
            <h2>How can we help?</h2>
            {SUGGESTIONS.map((text) => (
              <button key={text} onClick={() => actions.send(text)}>
                {text}
              </button>
            ))}
          </div>
        )}
        {messages.map((message, at) => {
          const isLast = at === messages.length - 1;
          const shared = { message, isBusy, actions };
          if (message.role === "user")
            return <Said key={message.id} isSending={isLast && isPosting} {...shared} />;
          return <Reply key={message.id} {...{ isLast, isOffline, orders }} {...shared} />;
        })}
        {isBusy && !isPosting && (
          <div className="dots" aria-hidden>
            <i />
            <i />
            <i />
          </div>
        )}
      </div>
      <div className="foot">
        {!isFollowing && (
          <button className="jump" onClick={pressed()}>
            Jump to the latest
          </button>
        )}
        <p className="unseen" role="status">
          {announcement(thread, orders)}
        </p>
        <p className="problem" role="alert">
          {problem || (isOffline && "The desk cannot be reached. Trying again…")}
        </p>
        <form onSubmit={submit}>
          <TextBox
            ref={box}
            aria-label="Message"
            placeholder="Ask about an order"
            value={draft}
            onChange={(event) => setDraft(event.target.value)}
          />
          {isBusy && !isPosting ? (
            <FreshButton onClick={pressed(thread.stop)}>Stop</FreshButton>
          ) : (
            <button className="primary" aria-disabled={isBusy || !isLoaded}>
              Send
            </button>
          )}
        </form>
      </div>
    </main>
  );
}
