package io.coldlog.registry;

import io.apicurio.common.apps.config.DynamicConfigPropertyList;
import java.util.List;
import javax.enterprise.context.ApplicationScoped;
import javax.enterprise.inject.Produces;

/** Apicurio needs a list of the settings that can change while it runs. The tests change none. */
@ApplicationScoped
public class NoDynamicSettings {
    @Produces
    @ApplicationScoped
    DynamicConfigPropertyList settings() {
        return new DynamicConfigPropertyList(List.of());
    }
}
