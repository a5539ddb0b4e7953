package io.coldlog.e2e;

import io.coldlog.harness.Project;
import io.coldlog.harness.SingleBrokerStack;
import org.junit.jupiter.api.extension.ExtensionContext;
import org.junit.jupiter.api.extension.ExtensionContext.Namespace;
import org.junit.jupiter.api.extension.ParameterContext;
import org.junit.jupiter.api.extension.ParameterResolver;

/** Gives every test the same {@link SingleBrokerStack}, which JUnit closes after the last test. */
final class SharedStack implements ParameterResolver {
    static final String STORE_KIND = System.getProperty("harness.store");

    @Override
    public boolean supportsParameter(ParameterContext parameter, ExtensionContext context) {
        return parameter.getParameter().getType() == SingleBrokerStack.class;
    }

    @Override
    public SingleBrokerStack resolveParameter(ParameterContext parameter, ExtensionContext context) {
        return context.getRoot()
                .getStore(Namespace.GLOBAL)
                .computeIfAbsent(SingleBrokerStack.class, key -> start(), SingleBrokerStack.class);
    }

    private static SingleBrokerStack start() {
        return make(Project.kafkaVersion() + "-" + STORE_KIND, stack -> {
            stack.start(Project.kafkaVersion(), STORE_KIND);
            return stack;
        });
    }

    interface Setup<T> {
        T on(SingleBrokerStack stack) throws Exception;
    }

    /** Sets up a new stack, and closes it if that fails. */
    static <T> T make(String run, Setup<T> setup) {
        try {
            SingleBrokerStack stack = new SingleBrokerStack(run);
            try {
                return setup.on(stack);
            } catch (Exception | AssertionError e) {
                stack.close();
                throw e;
            }
        } catch (Exception e) {
            throw new IllegalStateException("cannot set up " + run + ": " + e.getMessage(), e);
        }
    }
}
