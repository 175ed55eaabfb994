// Starts each player that is not running yet. Players have no ids, so a page may hold any number.
document.querySelectorAll(".jt-player").forEach((root) => {
  if (root.isStarted) return;
  root.isStarted = true;
  const all = (selector) => [...root.querySelectorAll(selector)];
  const [button, slider, speed, counter, instruction, stored] = [
    ".jt-play", "input", "select", ".jt-step", ".jt-instruction", ".jt-data",
  ].map((selector) => root.querySelector(selector));
  const [images, readings] = [all(".jt-camera img"), all(".jt-value")];
  const { fps, steps, texts, instructions, values, frames } = JSON.parse(stored.textContent);
  const last = steps.length - 1;
  let animation = null;

  function draw(index) {
    slider.value = index;
    counter.textContent = `step ${steps[index]}`;
    slider.setAttribute("aria-valuetext", counter.textContent);
    instruction.textContent = texts[instructions[index]];
    images.forEach((image, n) => (image.src = frames[n][index]));
    readings.forEach((reading, n) => (reading.textContent = values[n][index]));
    root.style.setProperty("--jt-at", `${(100 * steps[index]) / (steps[last] || 1)}%`);
  }

  function drawNear(step) {
    const after = steps.findIndex((own) => own >= step);
    const index = after < 0 ? last : after;
    draw(index > 0 && step - steps[index - 1] < steps[index] - step ? index - 1 : index);
  }

  function pause() {
    cancelAnimationFrame(animation);
    animation = null;
    button.textContent = "Play";
  }

  // By the clock, so that a slow machine drops frames and keeps the robot's pace.
  function play() {
    let step = slider.valueAsNumber === last ? 0 : steps[slider.valueAsNumber];
    let before = null;
    const tick = (now) => {
      step += ((now - (before ?? now)) / 1000) * fps * speed.value;
      before = now;
      drawNear(step);
      if (step >= steps[last] || !root.isConnected) pause();
      else animation = requestAnimationFrame(tick);
    };
    button.textContent = "Pause";
    animation = requestAnimationFrame(tick);
  }

  button.addEventListener("click", () => (animation === null ? play() : pause()));
  slider.addEventListener("input", () => {
    pause();
    draw(slider.valueAsNumber);
  });
  for (const plot of all(".jt-plot")) {
    const seek = (event) => {
      if (!plot.hasPointerCapture(event.pointerId)) return;
      const box = plot.getBoundingClientRect();
      pause();
      drawNear(((event.clientX - box.left) / box.width) * steps[last]);
    };
    plot.addEventListener("pointerdown", (event) => {
      plot.setPointerCapture(event.pointerId);
      seek(event);
    });
    plot.addEventListener("pointermove", seek);
  }
  for (const chart of all(".jt-chart")) {
    const keys = chart.querySelectorAll("button");
    const views = chart.querySelectorAll(".jt-view");
    const choose = (shown) => {
      views.forEach((view, n) => (view.hidden = n !== shown));
      keys.forEach((key, n) => key.setAttribute("aria-pressed", !shown || n + 1 === shown));
    };
    keys.forEach((key, n) => {
      key.title = "Show this line alone, or all again";
      key.addEventListener("click", () => choose(views[n + 1].hidden ? n + 1 : 0));
    });
  }
  // Room for the longest value, so that nothing shifts while it plays.
  readings.forEach((reading, n) => {
    reading.style.minWidth = `${Math.max(...values[n].map((value) => value.length))}ch`;
  });
  counter.style.minWidth = `${`step ${steps[last]}`.length}ch`;
  draw(0);
});
