import { useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

/** Resolves after a time, or at once when `signal` aborts. */
export function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, milliseconds);
    signal?.addEventListener("abort", wake);
  });
}

/**
 * Load data for `keys`, and again every `every` milliseconds (or `every(data)`) while the tab is in view.
 * A change of `version` loads again but keeps the old data on screen meanwhile.
 */
export function useLoad(load, keys, { every, version } = {}) {
  const key = JSON.stringify(keys);
  const [state, setState] = useState({});
  const [turn, setTurn] = useState(0);
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    (async () => {
      let data;
      while (!signal.aborted) {
        try {
          data = await load(signal);
          if (!signal.aborted) setState({ key, data });
        } catch (error) {
          if (!signal.aborted) setState((old) => ({ key, data: old.key === key ? old.data : undefined, error }));
        }
        const pause = typeof every === "function" ? every(data) : every;
        if (!pause) return;
        do await sleep(pause, signal);
        while (document.hidden && !signal.aborted);
      }
    })();
    return () => stop.abort();
  }, [key, turn, version]);
  return { ...(state.key === key && state), reload: () => setTurn((old) => old + 1) };
}

/** Something a person sets off. It cannot be started twice at once, and its failure is kept for showing. */
export function useAction(act) {
  const [state, setState] = useState({ busy: false });
  const running = useRef(false);
  async function run(...given) {
    if (running.current) return;
    running.current = true;
    setState({ busy: true });
    try {
      await act(...given);
      setState({ busy: false });
    } catch (error) {
      setState({ busy: false, error });
    }
    running.current = false;
  }
  return { ...state, run };
}

/** Render again at intervals, for clocks. */
export function useTick(milliseconds) {
  const [, tick] = useState();
  useEffect(() => {
    const timer = milliseconds && setInterval(() => tick({}), milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
}

export function useSize(ref) {
  const [size, setSize] = useState(null);
  useLayoutEffect(() => {
    const element = ref.current;
    const observer = new ResizeObserver(() => setSize({ width: element.offsetWidth, height: element.offsetHeight }));
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  return size;
}

/** Props for a scrolling element that stays at its end as it grows, until the reader scrolls up. */
export function useStickToEnd(enabled = true) {
  const ref = useRef();
  const stuck = useRef(true);
  useLayoutEffect(() => {
    if (!enabled) return;
    const element = ref.current;
    const follow = () => stuck.current && element.scrollTo(0, element.scrollHeight);
    const observer = new MutationObserver(follow);
    observer.observe(element, { childList: true, subtree: true, characterData: true });
    follow();
    return () => observer.disconnect();
  }, [enabled]);
  const onScroll = ({ currentTarget: element }) => {
    stuck.current = element.scrollHeight - element.scrollTop - element.clientHeight < 60;
  };
  return { ref, onScroll };
}
