package vkpte;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * Runs a .pte on a Vulkan GPU, from the plans that {@code vkpte compile} made for it.
 *
 * <p>Threads that share a program take turns. Only {@link #close} frees its memory.
 */
public final class Program implements AutoCloseable {
    /** A file that must stay as it is while the program is open. */
    public static final class Source {
        private final String path;
        private final long[] range;

        private Source(String path, long... range) {
            this.path = path;
            this.range = range;
        }

        public static Source of(String path) {
            require(!path.isEmpty(), "the path is empty");
            return new Source(path, -1, 0, 0);
        }

        /**
         * Part of an open file, such as an uncompressed Android asset. A length of 0 or -1 is all
         * the rest. The descriptor may be closed once the program is open.
         */
        public static Source of(int descriptor, long offset, long length) {
            require(offset >= 0 && length >= -1, "the offset or the length is negative");
            return new Source("", descriptor, offset, Math.max(length, 0));
        }
    }

    public static final class Options {
        /** The model's .ptd files. Those beside a model's path need not be given. */
        public final List<Source> data = new ArrayList<>();
        /** The path of a file in which the driver's compiled shaders are kept. */
        public String pipelineCache;
        /** An index, or part of a name. Default: the best. */
        public String device;
        /** Default: the device's own, or else "baseline". */
        public String profile;
        /** For the model's random numbers. Default: a new one at each reset. */
        public Long seed;
    }

    public enum DType {
        UINT8(0, 1), INT8(1, 1), INT16(2, 2), INT32(3, 4), INT64(4, 8),
        FLOAT16(5, 2), FLOAT32(6, 4), FLOAT64(7, 8), BOOL(11, 1), BFLOAT16(15, 2);

        private final int number;
        /** The size of one element. */
        public final int bytes;

        DType(int number, int bytes) {
            this.number = number;
            this.bytes = bytes;
        }

        private static DType of(long number) {
            for (DType each : values()) if (each.number == number) return each;
            throw new Failure(Status.BAD_FILE, "the plan has the unknown dtype " + number);
        }
    }

    /** Elements in row-major order, in a direct buffer that Java owns. */
    public static final class Tensor {
        public final DType dtype;
        private final long[] shape;
        private final ByteBuffer data;

        /** Shares the buffer's bytes from its position on. They must be in native byte order. */
        public Tensor(DType dtype, ByteBuffer buffer, long... shape) {
            this.dtype = dtype;
            this.shape = shape.clone();
            data = buffer.slice();
            int size = sizeOf(dtype, this.shape);
            require(data.isDirect(), "the buffer is not direct; use ByteBuffer.allocateDirect");
            require(dtype.bytes == 1 || buffer.order() == ByteOrder.nativeOrder(),
                    "the buffer's order must be ByteOrder.nativeOrder()");
            require(data.capacity() >= size,
                    "the tensor needs " + size + " bytes, and the buffer has " + data.capacity());
            // Java 9 overrides this method, and older Android lacks the override.
            ((java.nio.Buffer) data).limit(size);
        }

        /** A tensor of zeros. */
        public static Tensor allocate(DType dtype, long... shape) {
            ByteBuffer buffer = ByteBuffer.allocateDirect(sizeOf(dtype, shape));
            return new Tensor(dtype, buffer.order(ByteOrder.nativeOrder()), shape);
        }

        public long[] shape() {
            return shape.clone();
        }

        /** A new view of the elements, in native byte order. */
        public ByteBuffer data() {
            return data.slice().order(ByteOrder.nativeOrder());
        }

        private static int sizeOf(DType dtype, long[] shape) {
            require(shape.length <= MAX_RANK, "a tensor has at most " + MAX_RANK + " axes");
            double size = dtype.bytes;
            for (long side : shape) {
                require(side >= 0, "the shape has a negative size");
                size *= side;
            }
            require(size <= Integer.MAX_VALUE, "the tensor is too large for a ByteBuffer");
            return (int) size;
        }
    }

    /** An input or an output of a method. */
    public static final class Port {
        public final String name;
        public final DType dtype;
        /** Whether it is an input that may be left off the end of the list. */
        public final boolean optional;
        public final long[] minShape, maxShape;

        private Port(String name, long[] words) {
            int rank = words.length / 2 - 1;
            this.name = name;
            dtype = DType.of(words[0]);
            optional = words[1] != 0;
            minShape = Arrays.copyOfRange(words, 2, 2 + rank);
            maxShape = Arrays.copyOfRange(words, 2 + rank, words.length);
        }
    }

    public static final class Signature {
        public final List<Port> inputs, outputs;

        private Signature(List<Port> inputs, List<Port> outputs) {
            this.inputs = inputs;
            this.outputs = outputs;
        }
    }

    /** As {@code vkpte_status} in vkpte.h, and in its order. */
    public enum Status { OK, BAD_INPUT, BAD_FILE, NO_MEMORY, NO_DEVICE, NEEDS_RESET }

    /** What the player refused, or failed to do. */
    public static final class Failure extends RuntimeException {
        private static final long serialVersionUID = 1;
        public final Status status;

        private Failure(Status status, String message) {
            super(message);
            this.status = status;
        }
    }

    // bridge.c has the same numbers.
    private static final int TEXT_ERROR = 0, TEXT_DEVICE = 1, TEXT_PROFILE = 2;
    private static final int MAX_RANK = 16, RANGE_WORDS = 3, LAYOUT_WORDS = 2 + MAX_RANK;

    static {
        System.loadLibrary("vkpte_jni");
    }

    private final Map<String, Signature> methods = new LinkedHashMap<>();
    private long handle;

    private Program() {}

    /** Reads no weight. */
    public static Program open(String model, String plan) {
        return open(Source.of(model), Source.of(plan), new Options());
    }

    /** Reads no weight. */
    public static Program open(Source model, Source plan, Options options) {
        List<Source> files = new ArrayList<>(Arrays.asList(model, plan));
        files.addAll(options.data);
        List<String> texts = new ArrayList<>();
        for (String each : Arrays.asList(options.pipelineCache, options.device, options.profile))
            texts.add(each == null ? "" : each);
        long[] ranges = new long[files.size() * RANGE_WORDS];
        for (int i = 0; i < files.size(); i++) {
            texts.add(files.get(i).path);
            System.arraycopy(files.get(i).range, 0, ranges, i * RANGE_WORDS, RANGE_WORDS);
        }
        Program program = new Program();
        try {
            program.load(encode(texts), ranges, options.seed);
        } catch (RuntimeException | Error failure) {
            program.close();
            throw failure;
        }
        return program;
    }

    /** Each method's signature, by its name. */
    public synchronized Map<String, Signature> methods() {
        return Collections.unmodifiableMap(methods);
    }

    public synchronized String deviceName() {
        return decode(nativeText(openHandle(), TEXT_DEVICE));
    }

    public synchronized String profileName() {
        return decode(nativeText(openHandle(), TEXT_PROFILE));
    }

    /** The outputs are copies, which outlive later runs and the program. */
    public synchronized Tensor[] run(String method, Tensor... inputs) {
        long[] results = new long[1];
        call(method, inputs, results);
        Tensor[] outputs = new Tensor[methods.get(method).outputs.size()];
        for (int i = 0; i < outputs.length; i++) {
            long[] words = nativeOutput(results[0], i);
            long[] shape = Arrays.copyOfRange(words, 1, words.length);
            outputs[i] = Tensor.allocate(DType.of(words[0]), shape);
            nativeCopyOutput(results[0], i, outputs[i].data);
        }
        return outputs;
    }

    /**
     * Loads the weights and compiles the shaders for inputs of these shapes, and runs nothing. With
     * no inputs, it takes the largest shapes.
     */
    public synchronized void warmUp(String method, Tensor... inputs) {
        call(method, inputs, null);
    }

    /** Gives the model's buffers, such as its key-value cache, their initial values. */
    public synchronized void reset() {
        nativeReset(openHandle());
    }

    /** Waits for another thread's run to end. Closing twice does nothing. */
    @Override
    public synchronized void close() {
        nativeClose(handle);
        handle = 0;
    }

    private synchronized void load(byte[] texts, long[] ranges, Long seed) {
        long[] opened = new long[1];
        int status = nativeOpen(texts, ranges, seed != null, seed == null ? 0 : seed, opened);
        handle = opened[0];
        check(status);
        byte[] name;
        for (int i = 0; (name = nativeMethodName(handle, i)) != null; i++) {
            Signature signature = new Signature(ports(i, false), ports(i, true));
            if (methods.put(decode(name), signature) != null)
                throw new Failure(Status.BAD_FILE, "the plan has two methods of one name");
        }
    }

    private List<Port> ports(int method, boolean areOutputs) {
        List<Port> ports = new ArrayList<>();
        byte[] name;
        for (int i = 0; (name = nativePortName(handle, method, areOutputs, i)) != null; i++)
            ports.add(new Port(decode(name), nativePort(handle, method, areOutputs, i)));
        return Collections.unmodifiableList(ports);
    }

    private void call(String method, Tensor[] inputs, long[] results) {
        long[] layouts = new long[inputs.length * LAYOUT_WORDS];
        ByteBuffer[] buffers = new ByteBuffer[inputs.length];
        for (int i = 0; i < inputs.length; i++) {
            Tensor input = Objects.requireNonNull(inputs[i], "an input is null");
            layouts[i * LAYOUT_WORDS] = input.dtype.number;
            layouts[i * LAYOUT_WORDS + 1] = input.shape.length;
            System.arraycopy(input.shape, 0, layouts, i * LAYOUT_WORDS + 2, input.shape.length);
            buffers[i] = input.data;
        }
        byte[] name = encode(Collections.singletonList(method));
        check(nativeRun(openHandle(), name, layouts, buffers, results));
    }

    private long openHandle() {
        if (handle == 0) throw new IllegalStateException("the program is closed");
        return handle;
    }

    private void check(int status) {
        if (status < 0) throw new Failure(Status.NO_MEMORY, "the host is out of memory");
        if (status > 0)
            throw new Failure(Status.values()[status], decode(nativeText(handle, TEXT_ERROR)));
    }

    private static void require(boolean holds, String otherwise) {
        if (!holds) throw new IllegalArgumentException(otherwise);
    }

    /** The texts end to end in UTF-8, with a zero after each. */
    private static byte[] encode(List<String> texts) {
        StringBuilder joined = new StringBuilder();
        for (String text : texts) {
            require(text.indexOf(0) < 0, "a name or a path holds the character U+0000");
            joined.append(text).append('\0');
        }
        return joined.toString().getBytes(StandardCharsets.UTF_8);
    }

    private static String decode(byte[] text) {
        return new String(text, StandardCharsets.UTF_8);
    }

    private static native int nativeOpen(
            byte[] texts, long[] ranges, boolean hasSeed, long seed, long[] handle);
    private static native void nativeClose(long handle);
    private static native void nativeReset(long handle);
    private static native byte[] nativeText(long handle, int which);
    private static native byte[] nativeMethodName(long handle, int index);
    private static native byte[] nativePortName(
            long handle, int method, boolean isOutput, int index);
    private static native long[] nativePort(long handle, int method, boolean isOutput, int index);
    private static native int nativeRun(
            long handle, byte[] method, long[] layouts, ByteBuffer[] buffers, long[] outputs);
    private static native long[] nativeOutput(long outputs, int index);
    private static native void nativeCopyOutput(long outputs, int index, ByteBuffer buffer);
}
