// BullMQ for Node. With arguments, a worker: CONCURRENCY [CLUSTER_LIMIT].
// With none, the counterpart of benchmarks/client.py: a request on stdin, a reply on stdout.

const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, QueueEvents, Worker } = require("bullmq");

const CHUNK = 1000;
const NAP_MS = 10;

const { hostname, port } = new URL(process.env.BENCH_REDIS_URL);
const connection = { host: hostname, port: Number(port) };
const queue = new Queue("bench", { connection });

const range = (length) => Array.from({ length }, (_, i) => i);

async function work(concurrency, clusterLimit) {
  // The same notes as benchmarks/probe.py keeps.
  const notes = [];
  const tick = () => notes.push((performance.timeOrigin + performance.now()) / 1000);
  const file = fs.openSync(`${process.env.BENCH_NOTES}/${process.pid}.notes`, "a");
  setInterval(() => fs.writeSync(file, new Float64Array(notes.splice(0))), 50);

  async function processJob(job) {
    tick();
    if (job.name === "nap") {
      await sleep(NAP_MS);
      tick();
    }
    return job.data.value;
  }

  if (clusterLimit) await queue.setGlobalConcurrency(clusterLimit);
  new Worker("bench", processJob, { connection, concurrency });
}

async function repeat(times, measure) {
  const figures = [];
  for (const i of range(times)) figures.push(await measure(i));
  return figures;
}

async function elapsedMs(action) {
  const start = performance.now();
  await action();
  return performance.now() - start;
}

const rates = (jobs, laps, action) => repeat(laps, async () => (1000 * jobs) / (await elapsedMs(action)));

const operations = {
  async fill({ task, values }) {
    for (let start = 0; start < values.length; start += CHUNK) {
      await queue.addBulk(values.slice(start, start + CHUNK).map((value) => ({ name: task, data: { value } })));
    }
    return null;
  },

  bulk_rates: ({ jobs, laps }) => rates(jobs, laps, () => operations.fill({ task: "noop", values: range(jobs) })),

  enqueue_rates({ jobs, laps, callers }) {
    async function caller(first) {
      for (let value = first; value < jobs; value += callers) await queue.add("noop", { value });
    }
    return rates(jobs, laps, () => Promise.all(range(callers).map(caller)));
  },

  round_trips_ms({ jobs, laps }) {
    const events = new QueueEvents("bench", { connection, lastEventId: "0" });
    async function roundTrip(value) {
      const completed = new Promise((resolve) => events.once("completed", resolve));
      await queue.add("noop", { value });
      const { returnvalue } = await completed;
      if (returnvalue !== value) throw new Error(`sent ${value}, but the result is ${returnvalue}`);
    }
    return repeat(laps, async () => {
      const times = await repeat(jobs, (value) => sleep(2).then(() => elapsedMs(() => roundTrip(value))));
      return times.sort((a, b) => a - b)[jobs >> 1];
    });
  },
};

async function answer() {
  const request = JSON.parse(fs.readFileSync(0, "utf8"));
  const reply = await operations[request.operation](request.arguments);
  process.stdout.write(`${JSON.stringify(reply)}\n`, () => process.exit());
}

if (process.argv.length > 2) work(...process.argv.slice(2).map(Number));
else answer();
