// Makes a container in Azurite, which has no flag for that.
//
//   node make-container.mjs ACCOUNT KEY CONTAINER_URL
import { createHmac } from "node:crypto";

const [account, key, container] = process.argv.slice(2);
const headers = { "x-ms-date": new Date().toUTCString(), "x-ms-version": "2023-11-03" };
const signed = [
    "PUT",
    ...Array(11).fill(""), // The standard headers, none of which is sent.
    ...Object.entries(headers).map((header) => header.join(":")),
    `/${account}${new URL(container).pathname}`,
    "restype:container",
].join("\n");
const signature = createHmac("sha256", Buffer.from(key, "base64")).update(signed).digest("base64");
headers.authorization = `SharedKey ${account}:${signature}`;
const reply = await fetch(`${container}?restype=container`, { method: "PUT", headers });
if (!reply.ok) {
    throw new Error(`${reply.status}: ${await reply.text()}`);
}
