"""Events, commits, file trees and the store that keeps them."""
