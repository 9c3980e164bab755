import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import vkpte.Program;
import vkpte.Program.DType;
import vkpte.Program.Source;
import vkpte.Program.Tensor;

/** Uses the Java class as an app might, and prints what it sees, for test_java.py to judge. */
public final class Checks {
    private static String folder;

    public static void main(String[] arguments) throws Exception {
        folder = arguments[0];
        runs();
        fromDescriptors(Arrays.copyOfRange(arguments, 1, arguments.length));
        misuses();
        threads();
        say("seeded", drawn(-7L));
        say("unseeded twice alike", drawn(null).equals(drawn(null)));
    }

    private static String drawn(Long seed) {
        Program.Options options = new Program.Options();
        options.seed = seed;
        Source model = Source.of(folder + "/random.pte"), plan = Source.of(folder + "/random.plan");
        try (Program program = Program.open(model, plan, options)) {
            return text(program.run("forward", ids(1, 2))[0]);
        }
    }

    private static Program open() {
        return Program.open(folder + "/m.pte", folder + "/m.plan");
    }

    private static Tensor ids(long... values) {
        Tensor tensor = Tensor.allocate(DType.INT64, values.length);
        tensor.data().asLongBuffer().put(values);
        return tensor;
    }

    private static String text(Tensor tensor) {
        float[] values = new float[tensor.data().remaining() / 4];
        tensor.data().asFloatBuffer().get(values);
        return "[" + Arrays.toString(tensor.shape()) + ", " + Arrays.toString(values) + "]";
    }

    private static void say(String name, Object value) {
        // The test reads ASCII, whatever the JVM's locale.
        StringBuilder line = new StringBuilder();
        for (char each : (name + ": " + value).toCharArray())
            line.append(each < 128 ? "" + each : String.format("\\u%04x", (int) each));
        System.out.println(line);
    }

    private static void fails(String name, Runnable action) {
        try {
            action.run();
            say(name, "nothing was thrown");
        } catch (Program.Failure failure) {
            say(name, failure.status + " " + failure.getMessage());
        } catch (RuntimeException other) {
            say(name, other.getClass().getSimpleName() + " " + other.getMessage());
        }
    }

    private static void runs() {
        Tensor[] first;
        try (Program program = open()) {
            say("device", program.deviceName());
            say("profile", program.profileName());
            for (Map.Entry<String, Program.Signature> method : program.methods().entrySet()) {
                Program.Port port = method.getValue().inputs.get(0);
                say(method.getKey(), Arrays.asList(port.name, port.dtype, port.optional,
                        Arrays.toString(port.minShape), Arrays.toString(port.maxShape),
                        method.getValue().outputs.size(), method.getValue().outputs.get(1).dtype));
            }
            program.warmUp("forward");
            program.warmUp("forward", ids(0, 0));
            first = program.run("forward", ids(1, 2));
            say("second", text(program.run("forward", ids(3, 4, 0))[0]));
            program.reset();
            ByteBuffer odd = ByteBuffer.allocateDirect(40).order(ByteOrder.nativeOrder());
            odd.put((byte) 9).putLong(1, 1).putLong(9, 2);
            odd = odd.asReadOnlyBuffer().order(ByteOrder.nativeOrder());
            say("after reset", text(program.run("forward", new Tensor(DType.INT64, odd, 2))[0]));
        }
        System.gc();
        say("first", text(first[0]));
        say("integers", first[1].dtype + " " + first[1].data().getLong(8));
    }

    private static void fromDescriptors(String[] numbers) {
        List<Source> parts = new ArrayList<>();
        for (int i = 1; i < numbers.length; i += 2)
            parts.add(Source.of(Integer.parseInt(numbers[0]), Long.parseLong(numbers[i]),
                    Long.parseLong(numbers[i + 1])));
        Program.Options options = new Program.Options();
        fails("no data", () -> {
            try (Program program = Program.open(parts.get(0), parts.get(1), options)) {
                program.run("forward", ids(1, 2));
            }
        });
        options.data.add(parts.get(2));
        options.pipelineCache = folder + "/shaders-\ud83d\ude00";
        options.profile = "baseline";
        try (Program program = Program.open(parts.get(0), parts.get(1), options)) {
            say("asset", text(program.run("forward", ids(1, 2))[0]));
        }
        fails("no descriptor", () -> Program.open(Source.of(-1, 0, 0), parts.get(1), options));
        options.device = "no such device";
        fails("no device", () -> Program.open(parts.get(0), parts.get(1), options));
    }

    private static void misuses() {
        ByteOrder order = ByteOrder.nativeOrder();
        ByteBuffer small = ByteBuffer.allocateDirect(15).order(order);
        fails("heap", () -> new Tensor(DType.INT64, ByteBuffer.allocate(16).order(order), 2));
        fails("small", () -> new Tensor(DType.INT64, small, 2));
        fails("order", () -> new Tensor(DType.INT64, ByteBuffer.allocateDirect(16), 2));
        fails("negative", () -> new Tensor(DType.INT64, small, -1, -1));
        fails("overflow", () -> new Tensor(DType.INT64, small, 1L << 32, 1L << 32));
        fails("rank", () -> new Tensor(DType.INT64, small, new long[17]));
        fails("null buffer", () -> new Tensor(DType.INT64, null, 2));
        fails("null path", () -> Program.open(null, "m.plan"));
        fails("absent", () -> Program.open(folder + "/m.pte", folder + "/\ud83d\ude00"));
        Program program = open();
        fails("null method", () -> program.run(null, ids(1, 2)));
        fails("null input", () -> program.run("forward", (Tensor) null));
        fails("null inputs", () -> program.run("forward", (Tensor[]) null));
        fails("zero", () -> program.run("forward\0", ids(1, 2)));
        fails("dtype", () -> program.run("forward", Tensor.allocate(DType.BOOL, 2)));
        Tensor[] many = new Tensor[1000];
        Arrays.fill(many, ids(1, 2));
        fails("many", () -> program.run("forward", many));
        // The error's text has a longest length, so one of these is cut within a character.
        String euros = new String(new char[4000]).replace('\0', '\u20ac');
        fails("cut", () -> program.run(euros));
        fails("cut later", () -> program.run("x" + euros));
        fails("index", () -> program.run("forward", ids(1, 99)));
        fails("unreset", () -> program.run("forward", ids(1, 2)));
        program.reset();
        say("recovered", text(program.run("forward", ids(1, 2))[0]));
        program.close();
        program.close();
        fails("closed run", () -> program.run("forward", ids(1, 2)));
        fails("closed warmUp", () -> program.warmUp("forward"));
        fails("closed reset", program::reset);
        fails("closed deviceName", program::deviceName);
    }

    /** Two threads run one program until a third closes it. */
    private static void threads() throws Exception {
        Program program = open();
        CountDownLatch started = new CountDownLatch(2);
        List<FutureTask<Integer>> tasks = new ArrayList<>();
        for (long id : new long[] {1, 3}) {
            FutureTask<Integer> task = new FutureTask<>(() -> {
                int runs = 0, wrong = 0;
                try {
                    while (true) {
                        if (program.run("forward", ids(id, id))[1].data().getLong(0) != id + 1)
                            wrong++;
                        if (++runs == 10) started.countDown();
                        Thread.yield();
                    }
                } catch (IllegalStateException closed) {
                    return wrong;
                } finally {
                    if (runs < 10) started.countDown();
                }
            });
            tasks.add(task);
            new Thread(task).start();
        }
        started.await();
        program.close();
        say("wrong in threads", tasks.get(0).get() + tasks.get(1).get());
    }
}
