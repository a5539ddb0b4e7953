//! Provides the imports that Confluent's serializers never register, because its registry has them built in.
//!
//! Only the names, numbers and types of their fields matter for decoding, so nothing else is declared here.

/// Returns the source of a built-in file.
pub fn source(name: &str) -> Option<String> {
    let (package, declarations) = match name {
        // These files declare only options, which are ignored.
        "confluent/meta.proto" => ("confluent", String::new()),
        _ if name.starts_with("google/protobuf/") && name.ends_with("_features.proto") => ("pb", String::new()),
        "confluent/type/decimal.proto" => {
            ("confluent.type", message("Decimal", "bytes value, uint32 precision, int32 scale"))
        }
        "confluent/types/decimal.proto" => ("confluent.type", "import public 'confluent/type/decimal.proto';".into()),
        "confluent/type/variant.proto" => ("confluent.type", message("Variant", "bytes metadata, bytes value")),
        _ => ("google.type", google_type(name.strip_prefix("google/type/")?.strip_suffix(".proto")?)?),
    };
    Some(format!("syntax = 'proto3'; package {package}; {declarations}"))
}

fn google_type(name: &str) -> Option<String> {
    let import = |file: &str| format!("import 'google/protobuf/{file}.proto';");
    Some(match name {
        "calendar_period" => {
            symbols("CalendarPeriod", "CALENDAR_PERIOD_UNSPECIFIED DAY WEEK FORTNIGHT MONTH QUARTER HALF YEAR")
        }
        "color" => {
            import("wrappers")
                + &message("Color", "float red, float green, float blue, google.protobuf.FloatValue alpha")
        }
        "date" => message("Date", "int32 year, int32 month, int32 day"),
        "datetime" => {
            let fields = "int32 year, int32 month, int32 day, int32 hours, int32 minutes, int32 seconds, int32 nanos, \
                          google.protobuf.Duration utc_offset, TimeZone time_zone";
            import("duration") + &message("DateTime", fields) + &message("TimeZone", "string id, string version")
        }
        "dayofweek" => {
            symbols("DayOfWeek", "DAY_OF_WEEK_UNSPECIFIED MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY")
        }
        "decimal" => message("Decimal", "string value"),
        "expr" => message("Expr", "string expression, string title, string description, string location"),
        "fraction" => message("Fraction", "int64 numerator, int64 denominator"),
        "interval" => {
            import("timestamp")
                + &message("Interval", "google.protobuf.Timestamp start_time, google.protobuf.Timestamp end_time")
        }
        "latlng" => message("LatLng", "double latitude, double longitude"),
        "localized_text" => message("LocalizedText", "string text, string language_code"),
        "money" => message("Money", "string currency_code, int64 units, int32 nanos"),
        "month" => symbols(
            "Month",
            "MONTH_UNSPECIFIED JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER",
        ),
        "phone_number" => {
            let short_code = message("ShortCode", "string region_code, string number");
            let fields = numbered("optional string e164_number, ShortCode short_code, string extension");
            format!("message PhoneNumber {{ {short_code} {fields} }}")
        }
        "postal_address" => message(
            "PostalAddress",
            "int32 revision, string region_code, string language_code, string postal_code, string sorting_code, \
             string administrative_area, string locality, string sublocality, repeated string address_lines, \
             repeated string recipients, string organization",
        ),
        "quaternion" => message("Quaternion", "double x, double y, double z, double w"),
        "timeofday" => message("TimeOfDay", "int32 hours, int32 minutes, int32 seconds, int32 nanos"),
        _ => return None,
    })
}

fn message(name: &str, fields: &str) -> String {
    format!("message {name} {{ {} }}", numbered(fields))
}

/// Numbers the fields from 1 without gaps, as all the built-in messages do.
fn numbered(fields: &str) -> String {
    fields.split(',').zip(1..).map(|(field, number)| format!("{field} = {number};")).collect()
}

fn symbols(name: &str, symbols: &str) -> String {
    let values: String = symbols.split(' ').zip(0..).map(|(symbol, number)| format!("{symbol} = {number};")).collect();
    format!("enum {name} {{ {values} }}")
}
