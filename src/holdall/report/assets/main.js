// Fills the page in, and connects its controls.

function layOut() {
  showPeaks();
  showCurve();
  paint();
}

function startCharts() {
  const zoom = (factor) => () => {
    view.steps.zoom(factor);
    view.offsets.zoom(factor);
    chooseBuffer(null);
    redraw();
  };
  painters.push(paintTimeline, paintArena);
  timeline.listen([view.steps], { onHover: describeStep, onChoose: chooseStep });
  arena.listen([view.steps, view.offsets], {
    onHover: (event) => chooseBuffer(bufferAt(event), event),
    onLeave: () => chooseBuffer(null),
    onChoose: chooseStep,
  });
  byId("zoom-in").addEventListener("click", zoom(2));
  byId("zoom-out").addEventListener("click", zoom(0.5));
  byId("zoom-reset").addEventListener("click", zoom(0));
  byId("to-scale").addEventListener("change", redraw);
  byId("to-peak").addEventListener("click", () => chooseStep(plan.peakStep));
  byId("search").addEventListener("input", (event) => search(event.target.value));
  byId("search").addEventListener("keydown", (event) => event.key === "Enter" && goToNextMatch());
  const phases = PHASES.filter((phase) => steps.phase.includes(phase));
  byId("phases").replaceChildren(...legend(phases.length > 1 ? phases : []));
  showArenaNote();
  chooseStep(plan.peakStep);
}

followTheme(redraw);
addEventListener("resize", layOut);
addEventListener("scroll", hideTooltip);

showHeadline();
showPoints();
if (stepCount) startCharts();
else for (const section of document.querySelectorAll(".wide")) section.hidden = true;
layOut();
