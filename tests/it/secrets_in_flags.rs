//! Tests that a secret in a URL on the command line is never printed, whichever step rejects the URL.

use crate::support::node::Node;

const URLS: [&str; 4] = [
    "http://me:hush@127.0.0.1:1/a",
    "http://127.0.0.1:1/a?sv=1&sig=hush",
    "s3://key:hush/hush@logs/a",
    "hdfs://me:hush@127.0.0.1:1/a",
];

async fn assert_refused_without_secret(node: &Node, arguments: &[&str]) {
    let outcome = node.run(arguments).await;
    let printed = format!("{}{}", outcome.text(), outcome.stderr);
    assert!(
        matches!(outcome.code, Some(1 | 2)) && printed.to_lowercase().contains("error"),
        "{arguments:?}: {printed}"
    );
    assert!(!printed.contains("hush"), "{arguments:?}: {printed}");
}

#[tokio::test]
async fn neither_a_usage_error_nor_a_later_one_prints_the_secret() {
    let node = Node::new();
    node.run(&["init", "--store", "archive"]).await.succeeded();
    let commands = [
        "URL",
        "ls --store URL",
        "ls --store=URL --log-format json",
        "ls --stor URL",
        "ls --config URL",
        "ls --store archive URL",
        "ls --store archive orders URL",
        "tier --store archive URL",
        "replay --store archive --listen 127.0.0.1:0 --group-store URL",
        #[cfg(feature = "mirror")]
        "mirror orders --once --store archive --catalog URL",
        #[cfg(feature = "mirror")]
        "mirror orders --once --store archive --registry URL",
        #[cfg(feature = "mirror")]
        "mirror orders --once --store archive --warehouse URL",
    ];
    for command in commands {
        for url in URLS {
            let command = command.replace("URL", url);
            assert_refused_without_secret(&node, &command.split(' ').collect::<Vec<_>>()).await;
        }
    }
}

#[tokio::test]
async fn a_secret_in_an_environment_variable_is_in_neither_errors_nor_help() {
    for variable in ["COLDLOG_STORE", "COLDLOG_CONFIG", "COLDLOG_LOG_FORMAT"] {
        let node = Node::new().env(variable, URLS[0]);
        assert_refused_without_secret(&node, &["ls"]).await;
        let help = node.run(&["ls", "--help"]).await.succeeded();
        assert!(help.text().contains(variable) && !help.text().contains("hush"), "{}", help.text());
    }
}
