// The frame: a sidebar of threads and orders, and the open thread, whose id is in the address.

import { generateId } from "ai";
import { useCallback, useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";
import { get, PAGE_SIZE } from "./api.js";
import { Thread } from "./thread.jsx";
import "./style.css";

const STATES = { running: "Replying", queued: "Replying", paused: "Waiting for you" };

function idInAddress() {
  if (!/^#[\w-]{1,64}$/.test(location.hash)) history.replaceState(null, "", `#${generateId()}`);
  return location.hash.slice(1);
}

function useSidebar() {
  const [data, setData] = useState({ threads: [], orders: [], hasMore: false });
  const pages = useRef(1);
  const latest = useRef(0);

  const refresh = useCallback(async () => {
    const mine = ++latest.current;
    try {
      const orders = await get("/api/orders");
      const threads = [];
      let hasMore = true;
      for (let page = 0; page < pages.current && hasMore; page++) {
        const found = await get("/api/chat", threads.at(-1)?.cursor);
        threads.push(...found);
        hasMore = found.length === PAGE_SIZE;
      }
      if (mine === latest.current) setData({ threads, orders, hasMore });
    } catch {
      // The thread says so, and calls this again when the server is back.
    }
  }, []);

  function showMore() {
    pages.current++;
    refresh();
  }

  return { ...data, refresh, showMore };
}

function Sidebar({ id, threads, orders, hasMore, showMore }) {
  return (
    <>
      <a className="button" href="#">
        New chat
      </a>
      <nav aria-label="Chats">
        <h2>Chats</h2>
        {threads.length === 0 && <p className="note">None yet.</p>}
        <ul>
          {threads.map((thread) => (
            <li key={thread.id}>
              <a href={`#${thread.id}`} aria-current={thread.id === id ? "page" : undefined}>
                <span dir="auto">{thread.title || "Untitled"}</span>
                {thread.state in STATES && <small>{STATES[thread.state]}</small>}
              </a>
            </li>
          ))}
        </ul>
        {hasMore && (
          <button className="plain" onClick={showMore}>
            Show older chats
          </button>
        )}
      </nav>
      <section aria-label="Your orders" className="orders">
        <h2>Your orders</h2>
        <ul>
          {orders.map(({ item, dollars, status }) => (
            <li key={item}>
              <span>
                {item}, ${dollars}
              </span>{" "}
              <small>{status}</small>
            </li>
          ))}
        </ul>
      </section>
    </>
  );
}

function App() {
  const [id, setId] = useState(idInAddress);
  const sidebar = useSidebar();
  const drawer = useRef(); // holds the sidebar on a phone
  const title = sidebar.threads.find((thread) => thread.id === id)?.title;

  useEffect(() => {
    onhashchange = () => setId(idInAddress());
  }, []);
  useEffect(() => {
    document.title = title ? `${title} – Support desk` : "Support desk";
  }, [title]);

  function closeDrawer({ target }) {
    if (target === drawer.current || target.closest("a, .close")) drawer.current.close();
  }

  return (
    <>
      <header>
        <button className="menu" aria-haspopup="dialog" onClick={() => drawer.current.showModal()}>
          Chats
        </button>
        <h1>Support desk</h1>
      </header>
      <Thread key={id} id={id} orders={sidebar.orders} onChange={sidebar.refresh} />
      <aside className="sidebar">
        <Sidebar id={id} {...sidebar} />
      </aside>
      <dialog ref={drawer} aria-label="Chats and orders" onClick={closeDrawer}>
        <div className="sidebar">
          <button className="plain close">Close</button>
          <Sidebar id={id} {...sidebar} />
        </div>
      </dialog>
    </>
  );
}

createRoot(document.getElementById("app")).render(<App />);
