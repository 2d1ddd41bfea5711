// React puts strings into the page as text, so nothing that a user or a model wrote becomes markup.

import { getToolName, isToolUIPart } from "ai";
import { useEffect, useRef, useState } from "react";
import { FreshButton, TextBox } from "./controls.jsx";

const MARKS = {
  stopped: "This reply was stopped.",
  cut: "This reply was cut short.",
  failed: "This reply failed.",
};

/** Whether the reply went on without this text, as it does after a restart of the server. */
const wasDropped = (part, message) => part.providerMetadata?.trio_agents?.cut && !markOf(message);

export function textOf(message) {
  const texts = message.parts.filter((part) => part.type === "text" && !wasDropped(part, message));
  return texts.map((part) => part.text).join("\n");
}

export function markOf(message) {
  const { ending, reason } = message.metadata ?? {};
  const isExplained = ending === "failed" && reason !== "The run failed."; // as the quota's end is
  return isExplained ? reason : MARKS[ending];
}

const isChoice = (part) => part.type === "tool-choose_order" && part.state === "input-available";
export const isQuestion = (part) => isChoice(part) || part.state === "approval-requested";

/** What a call asks, or what came of it. The amount is the shop's, and not the model's. */
export function sentenceOf(part, orders, isLive) {
  const name = getToolName(part);
  const isDone = part.state === "output-available";
  if (name === "refund") {
    const order = orders.find((order) => order.item === part.input?.item);
    const what = order ? `$${order.dollars} for your ${order.item}` : "this order";
    if (isDone) return `Refunded ${what}.`;
    if (part.state === "output-error") return `The refund of ${what} failed.`;
    if (part.approval?.approved === false || part.state === "output-denied")
      return `You declined the refund of ${what}.`;
    if (!isLive) return `The refund of ${what} was left open.`;
    return isQuestion(part) ? `Refund ${what}?` : "Working on the refund…";
  }
  if (name === "choose_order") {
    if (isDone) return `You chose the ${part.output}.`;
    return isLive && part.state !== "output-error"
      ? "Which order do you mean?"
      : "No order was chosen.";
  }
  if (part.state === "output-error") return "A step failed.";
  return isDone && name.startsWith("transfer_to_")
    ? `Passed to ${name.slice("transfer_to_".length)}.`
    : "";
}

function Text({ part, message }) {
  return (
    <>
      <p className="text" dir="auto">
        {part.text}
      </p>
      {wasDropped(part, message) && (
        <p className="call">That was cut short, so the desk began again.</p>
      )}
    </>
  );
}

function Call({ part, orders, isLive, isAsked, actions }) {
  const sentence = sentenceOf(part, orders, isLive);
  if (!isAsked) return sentence && <p className={`call ${part.state}`}>{sentence}</p>;
  const decide = (approved) => () => actions.decide({ id: part.approval.id, approved });
  const choose = (output) => () =>
    actions.answer({ tool: "choose_order", toolCallId: part.toolCallId, output });
  return (
    <div className="question" role="group" aria-label={sentence}>
      <p>{sentence}</p>
      <div className="row">
        {part.approval ? (
          <>
            <FreshButton className="primary" onClick={decide(true)}>
              Approve
            </FreshButton>
            <FreshButton onClick={decide(false)}>Decline</FreshButton>
          </>
        ) : (
          orders.map(({ item, dollars }) => (
            <FreshButton key={item} onClick={choose(item)}>
              The {item}, ${dollars}
            </FreshButton>
          ))
        )}
      </div>
    </div>
  );
}

export function Reply({ message, orders, isLast, isBusy, isOffline, actions }) {
  const mark = markOf(message);
  // One question at a time, so that no other moves under the pointer as this one is answered.
  const asked = isLast && !isBusy && !mark && message.parts.find(isQuestion);
  return (
    <article className="assistant">
      <h2 className="unseen">The desk said</h2>
      {message.parts.map((part, at) => {
        if (part.type === "text") return <Text key={at} part={part} message={message} />;
        if (!isToolUIPart(part)) return null;
        return (
          <Call
            key={part.toolCallId}
            isLive={isLast && !mark}
            isAsked={part === asked}
            {...{ part, orders, actions }}
          />
        );
      })}
      {mark && <p className="mark">{mark}</p>}
      {isLast && !isBusy && !isOffline && !asked && (
        <FreshButton className="plain" onClick={actions.regenerate}>
          Regenerate
        </FreshButton>
      )}
    </article>
  );
}

export function Said({ message, isSending, isBusy, actions }) {
  const [draft, setDraft] = useState(null);
  const edit = useRef();
  const wasCancelled = useRef(false);
  useEffect(() => {
    if (wasCancelled.current) edit.current?.focus();
    wasCancelled.current = false;
  });

  function cancel() {
    wasCancelled.current = true;
    setDraft(null);
  }

  async function save(event) {
    event.preventDefault();
    if (isBusy || !draft.trim()) return;
    setDraft(null);
    if (!(await actions.send(draft, message.id))) setDraft(draft);
  }

  return (
    <article className="user">
      <h2 className="unseen">You said</h2>
      {draft === null ? (
        <>
          <p className={isSending ? "text sending" : "text"} dir="auto">
            {textOf(message)}
          </p>
          <button
            ref={edit}
            className="plain"
            disabled={isBusy}
            onClick={() => setDraft(textOf(message))}
          >
            {isSending ? "Sending…" : "Edit"}
          </button>
        </>
      ) : (
        <form onSubmit={save} onKeyDown={(event) => event.key === "Escape" && cancel()}>
          <TextBox
            aria-label="Your edit"
            autoFocus
            value={draft}
            onChange={(event) => setDraft(event.target.value)}
            onFocus={({ target }) => target.setSelectionRange(draft.length, draft.length)}
          />
          <p className="note">This replaces all that follows, but undoes no refund.</p>
          <div className="row">
            <button type="button" onClick={cancel}>
              Cancel
            </button>
            <button className="primary" disabled={isBusy}>
              Save
            </button>
          </div>
        </form>
      )}
    </article>
  );
}
