// Runs one TensorFlow.js call, read as JSON from standard input. Prints its output and gradients.
const { name, args, dy, differentiate } = JSON.parse(require("fs").readFileSync(0, "utf8"));
// The batchNormalization forms exist only in version 1.
const tf = require(name.startsWith("batchNormalization") ? "tfjs-core-1" : "@tensorflow/tfjs");
tf.enableProdMode();
tf.setBackend("cpu");

const values = args.map((arg) => (Array.isArray(arg) ? tf.tensor(arg) : (arg ?? undefined)));
const tensors = values.filter((value) => value instanceof tf.Tensor);

function call(...given) {
  const all = values.map((value) => (value instanceof tf.Tensor ? given.shift() : value));
  if (name !== "LRNGrad") return tf[name](...all);
  const [x, y, upstream, depthRadius, bias, alpha, beta] = all;
  return tf.engine().runKernel(name, { x, y, dy: upstream }, { depthRadius, bias, alpha, beta });
}

const gradients = differentiate ? tf.grads(call)(tensors, tf.tensor(dy)) : [];
console.log(JSON.stringify({ outputs: [call(...tensors).arraySync()], gradients: gradients.map((g) => g.arraySync()) }));
