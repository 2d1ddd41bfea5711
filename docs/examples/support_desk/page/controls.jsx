import { useEffect, useState } from "react";

const SETTLE_MS = 500;

/**
 * A button that may appear under the pointer, as Stop does after Send. It ignores the second half
 * of a double click, and any press before it could have been read.
 */
export function FreshButton({ onClick, ...props }) {
  const [isReady, setReady] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setReady(true), SETTLE_MS);
    return () => clearTimeout(timer);
  }, []);
  const click = (event) => isReady && event.detail < 2 && onClick();
  return <button type="button" aria-disabled={!isReady} onClick={click} {...props} />;
}

/** Enter submits its form, and Shift+Enter starts a line. */
export function TextBox(props) {
  function onKeyDown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return (
    <textarea
      rows={1}
      maxLength={4000}
      dir="auto"
      enterKeyHint="send"
      onKeyDown={onKeyDown}
      {...props}
    />
  );
}
